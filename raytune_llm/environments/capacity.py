"""How many episodes a worker keeps alive at once, if `max_concurrent_episodes` does not say."""

from contextlib import suppress
from pathlib import Path

import psutil

_MOST = 256  # about as many sequences as a sampler runs at once
_LEAST_BYTES = 64 * 2**20  # for an episode, whose tools may need more than was measured
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def concurrent_episodes(free_bytes: int, workers: int, episode_bytes: int) -> int:
    """The episodes of all the `workers` on a node may take half of its free memory."""
    return max(min(free_bytes // (2 * workers * max(episode_bytes, _LEAST_BYTES)), _MOST), 1)


def free_memory() -> int:
    """In a container, no more than its limit leaves beside this process."""
    free = psutil.virtual_memory().available
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return free


def own_memory() -> int:
    """Of this process and those that it has started, without the pages that they share."""
    total, process = 0, psutil.Process()
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += each.memory_full_info().uss
    return total
