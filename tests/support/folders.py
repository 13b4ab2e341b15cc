"""Planting a user's files in a folder, and checking that they survive."""

from raytune_llm.storage.location import Location


def plant(folder, names):
    for name in names:
        (Location(str(folder)) / name).write(b"mine")


def lost(folder, names):
    return [name for name in names if (Location(str(folder)) / name).read() != b"mine"]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
