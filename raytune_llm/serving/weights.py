"""The actor from which policy replicas fetch weights.

    trainer --put--> WeightStore <--get-- a replica that is asked for a version it does not hold

Replicas pull, so one that has just been restarted catches up in the same way as any other.
"""

import time

import ray


@ray.remote(max_restarts=-1, max_task_retries=-1)
class WeightStore:
    """It holds only references, one for each bucket. The bytes stay put."""

    def __init__(self) -> None:
        self._version = 0
        self._buckets: list[ray.ObjectRef] = []

    def put(self, buckets: list[ray.ObjectRef]) -> int:
        self._version = max(self._version + 1, time.time_ns())  # not even a restart repeats one
        self._buckets = buckets
        return self._version

    def get(self, version: int) -> list[ray.ObjectRef]:
        if version != self._version:
            raise ConnectionError(f"The weights of version {version} are no longer held.")
        return self._buckets
