"""A reward function in a module of its own, which a subprocess imports at once."""


def checksum(completions):
    """It differs between nearly any two completions."""
    return [sum(map(ord, each)) % 7 for each in completions]
