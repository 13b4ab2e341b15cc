"""Bringing a group within `cutoff_len`.

A cut only removes tokens, so an unfinished answer never gets a stop token. Each side of a pair
keeps at least what it would keep beside a shorter one.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from raytune_llm.data.groups import Completion, Group
from raytune_llm.data.problems import BadRow

_NOTHING = Completion([], [])


@dataclass(frozen=True)
class Limit:
    tokens: int
    reserved: int  # the least room for an answer
    cue: int  # the tokens at a prompt's end that ask for the answer
    bos_id: int | None

    def too_long(self, length: int) -> BadRow:
        return BadRow(
            "too long",
            f"it has {length:,} tokens and the limit is {self.tokens:,}; raise `cutoff_len`, or "
            "set `truncation_strategy` to cut it",
            length,
        )

    def keep_start(self, groups: list[Group]) -> list[Group]:
        """A later turn whose prompt leaves it no room is left out."""
        later = [group for group in groups[1:] if len(group.prompt) <= self._prompt_room(group)]
        return list(map(self._start_of, [groups[0], *later]))

    def keep_end(self, group: Group, is_text: bool) -> Group:
        if group.length <= self.tokens:
            return group
        context, answers = _at_last_answer(group)
        if is_text and answers:
            context, answers = _sequence(group), [_NOTHING]
        room = max((self._answer_room(context, answer) for answer in answers), default=0)
        excess = max(len(context.ids) + room - self.tokens, 0)
        bos = int(context.ids[0] == self.bos_id)
        context = _joined(_part(context, 0, bos), _part(context, bos + excess, None))
        return _group(context, [_part(answer, 0, room) for answer in answers])

    def split(self, group: Group) -> Iterator[Group]:
        """Blocks overlap by one token, so that each token is predicted once."""
        whole = _sequence(group)
        for start in range(0, len(whole.ids) - 1, self.tokens - 1):
            block = _trimmed(_part(whole, start, start + self.tokens))
            if len(block.ids) > 1:
                yield _group(block, [_NOTHING])

    def _prompt_room(self, group: Group) -> int:
        return self.tokens - min(self.reserved, group.length - len(group.prompt))

    def _start_of(self, group: Group) -> Group:
        prompt, kept = group.prompt, self._prompt_room(group)
        if len(prompt) > kept:
            cue = min(self.cue, kept - 1)
            prompt = prompt[: kept - cue] + prompt[len(prompt) - cue :]
        room = self.tokens - len(prompt)
        return Group(prompt, [_trimmed(_part(each, 0, room)) for each in group.completions])

    def _answer_room(self, context: Completion, answer: Completion) -> int:
        """The whole answer, if some of the question fits beside it. If not, they share."""
        length = len(answer.ids)
        if length + self.cue + 2 <= self.tokens:
            return length
        return min(length, max(self.tokens // 2, self.reserved, self.tokens - len(context.ids)))


def _at_last_answer(group: Group) -> tuple[Completion, list[Completion]]:
    """All that precedes the last answer, with its weights, and that answer or its sides."""
    if len(group.completions) != 1:
        return _untrained(group.prompt), group.completions
    whole = _sequence(group)
    start = len(whole.ids) - whole.weights[::-1].index(0.0)
    return _part(whole, 0, start), [_part(whole, start, None)]


def _group(context: Completion, answers: list[Completion]) -> Group:
    """The prompt reaches to the first trained token that has anything before it."""
    trained = (index for index, weight in enumerate(context.weights) if index and weight)
    start = next(trained, len(context.ids))
    rest = _part(context, start, None)
    return Group(context.ids[:start], [_joined(rest, answer) for answer in answers])


def _sequence(group: Group) -> Completion:
    return _joined(_untrained(group.prompt), group.completions[0])


def _untrained(ids: list[int]) -> Completion:
    return Completion(ids, [0.0] * len(ids))


def _joined(first: Completion, second: Completion) -> Completion:
    return Completion(first.ids + second.ids, first.weights + second.weights)


def _part(tokens: Completion, start: int, end: int | None) -> Completion:
    return Completion(tokens.ids[start:end], tokens.weights[start:end])


def _trimmed(tokens: Completion) -> Completion:
    """Nothing is learned from what follows the last trained token."""
    end = max((index + 1 for index, weight in enumerate(tokens.weights) if weight), default=0)
    return _part(tokens, 0, end)
