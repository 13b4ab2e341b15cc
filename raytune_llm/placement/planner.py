"""The planner: sizes and cards in, the resources of each process out.

It takes the first layout that fits, on the GPUs that are up, and then on one more node at a time:

1. Each sampler has room for its full KV cache, if the workers keep at least half of the GPUs.
2. The replicas are packed on as few GPUs as hold them. The workers take the rest.
3. A single worker shares a GPU with replicas, and takes turns with the policy if that sleeps.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Protocol

from raytune_llm.config.cluster import Deployment
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.errors import UserError
from raytune_llm.memory.need import Need, Turns
from raytune_llm.placement.bundles import (
    ROUNDING,
    Resources,
    amounts,
    fits,
    holds,
    positive,
    replica_bundles,
    total,
)
from raytune_llm.placement.capacity import Capacity
from raytune_llm.placement.cards import Card
from raytune_llm.placement.layout import Layout, Placement
from raytune_llm.placement.shares import WORKER, Claim, Packing, least_share, pack, share_for

MOST_ADDED = 64  # GPUs, by a cluster that does not say what it can add


class Sizes(Protocol):
    """A run's needs of GPU memory, in bytes with headroom, for a number of workers."""

    def worker(self, workers: int) -> float:
        """In the smallest micro-batch that the config allows."""

    def replicas(self, workers: int) -> Mapping[str, Need]: ...

    def turns(self) -> Turns | None:
        """Of a single worker. None if the policy is not a replica that sleeps between rollouts."""


def place(
    config: TrainConfig, capacity: Capacity, sizes: Sizes, workers: int | None = None
) -> Placement | None:
    """A run that `uses_gpus`. None if it does not fit, with its shards on at most `workers`."""
    cluster = config.cluster
    nodes = [node for node in capacity.gpu_nodes if holds(node, _per_worker(config, 0, cpus=0))]
    card, own = (capacity.card(cluster.device_memory, each) for each in ((), nodes))
    counts, workers = _gpu_counts(capacity, nodes), workers or most_shards(config, capacity)
    for size in card.sizes:
        worker_size = max(size, own.sizes[0])
        if cluster.resources_per_worker.get("GPU") != 0 and sizes.worker(workers) > worker_size:
            continue
        for gpus in counts:
            planner = _RunPlanner(config, sizes, _Cards(card, size, gpus, capacity), worker_size)
            for placement in planner.placements():
                if not _describe_shortage(placement.bundles, capacity):
                    return placement
    return None


def place_replicas(
    roles: Mapping[str, Deployment],
    needs: Mapping[str, Need],
    capacity: Capacity,
    device_memory: float | None,
) -> Placement | None:
    """Models that run without workers, as in `serve`. None if they do not fit."""
    card, counts = capacity.card(device_memory), {name: r.fewest for name, r in roles.items()}
    for size in card.sizes:
        for gpus in _gpu_counts(capacity, capacity.gpu_nodes):
            cards = _Cards(card, size, gpus, capacity)
            crowds = [math.ceil(max(counts.values()) / max(n, 1)) for n in (gpus, gpus - 1)]
            for crowd in dict.fromkeys((*crowds, None)):  # on all GPUs, or on all but one
                claims = cards.claims(roles, needs, counts, crowd)
                if claims is not None and len((packing := pack(claims)).gpus) <= gpus:
                    sized = _with_shares(roles, packing.shares)
                    if not _describe_shortage(replica_bundles(sized), capacity):
                        return Placement(0, 0, {}, sized, layout=cards.layout(packing, needs))
    return None


def uses_gpus(config: TrainConfig, capacity: Capacity) -> bool:
    asked = config.cluster.resources_per_worker.get("GPU")
    wants_any = asked != 0 or any(role.num_gpus != 0 for role in config.deployed.values())
    return bool(asked or (capacity.may_have_gpus and wants_any))


def place_without_memory(config: TrainConfig, capacity: Capacity) -> Placement:
    """The placement on CPUs. On GPUs, only what the config itself asks for.

    It refuses what the cluster can never hold.
    """
    cluster, has_gpus = config.cluster, uses_gpus(config, capacity)
    fewest, most = cluster.worker_range or (cluster.sequence_parallel_size,) * 2
    roles = _with_shares(config.deployed, dict.fromkeys(config.deployed, 0))
    is_sharing = most == 1 and any(role.num_gpus for role in roles.values())
    gpu = cluster.resources_per_worker.get("GPU", has_gpus * (0.01 if is_sharing else 1))
    placement = Placement(fewest, most, _per_worker(config, gpu), roles)
    if not placement.per_worker:
        raise UserError("`resources_per_worker` must hold something, such as {CPU: 0.5}.")
    if most > 1 and 0 < gpu < 1:
        raise UserError(
            f"{most} workers need a whole GPU each, and `resources_per_worker` gives them {gpu:g}."
        )
    if shortage := _describe_shortage(placement.bundles, capacity):
        raise UserError(
            f"The job needs {amounts(total(placement.bundles))}: {placement.describe()}.\n"
            f"The cluster {shortage}. Lower `num_workers`, `resources_per_worker` or "
            "`deployments`, or add nodes."
        )
    return placement


def replicas_without_memory(roles: Mapping[str, Deployment], capacity: Capacity) -> Placement:
    """The same for models that run without workers. Ray would wait for ever."""
    roles = _with_shares(roles, dict.fromkeys(roles, 0.01 * capacity.may_have_gpus))
    if shortage := _describe_shortage(bundles := replica_bundles(roles), capacity):
        raise UserError(
            f"The models need {amounts(total(bundles))}, and the cluster {shortage}. Ask for "
            "fewer replicas or smaller shares, or add nodes."
        )
    return Placement(0, 0, {}, roles)


def most_shards(config: TrainConfig, capacity: Capacity) -> int:
    """The workers that ZeRO can count on. No node is added for them on a guess."""
    cluster, counts = config.cluster, _gpu_counts(capacity, capacity.gpu_nodes) or [1]
    is_known = capacity.at_most is not None and capacity.card(cluster.device_memory).is_known
    default = max(counts[-1] if is_known else counts[0], cluster.sequence_parallel_size)
    return cluster.worker_range[0] if cluster.worker_range else default


def most_gpus(capacity: Capacity) -> int:
    """0 if the cluster does not say."""
    return max(_gpu_counts(capacity, capacity.gpu_nodes), default=0) * bool(capacity.at_most)


class _Cards(NamedTuple):
    """The GPUs that a layout may use."""

    card: Card
    size: float
    gpus: int
    capacity: Capacity

    def claims(
        self,
        roles: Mapping[str, Deployment],
        needs: Mapping[str, Need],
        counts: Mapping[str, int],
        crowd: int | None,
    ) -> dict[str, Claim] | None:
        """Those of the roles on GPUs. None if a replica fits neither a node nor its `num_gpus`.

        With `crowd`, a sampler claims its full cache, and so many of its replicas share a GPU.
        """
        claims = {}
        for name, role in roles.items():
            if (given := role.num_gpus) == 0:
                continue
            need = needs[name]
            if given and need.on_each(math.ceil(given)) > min(given, 1) * self.size:
                return None
            if given and not need.can_span(math.ceil(given)):
                return None
            if not (share := given or least_share(need, self.size, self.capacity.gpus_per_node)):
                return None
            full = min(share_for(need.on_each(is_roomy=True), self.size), 1) if need.cache else 0
            if crowd and full and not given:
                share = max(share, (100 // crowd) / 100 if counts[name] > 1 else full)
            claims[name] = Claim(counts[name], share, bool(given), full)
        return claims

    def layout(self, packing: Packing, needs: Mapping[str, Need], workers: int = 0) -> Layout:
        """`workers` have whole GPUs, beside those of the `packing`."""
        gpus = [[WORKER]] * workers + packing.gpus
        shares = {WORKER: 1.0} | packing.shares
        return Layout(self.card, self.size, gpus + [[]] * (self.gpus - len(gpus)), shares, needs)


@dataclass(frozen=True)
class _RunPlanner:
    config: TrainConfig
    sizes: Sizes
    cards: _Cards
    worker_size: float

    def placements(self) -> Iterator[Placement]:
        """The better first. A range of replicas has room to grow, if there is any."""
        cluster, roles = self.config.cluster, self.config.deployed
        needs = self.sizes.replicas(cluster.most_workers or max(self.cards.gpus - 1, 1))
        asked = cluster.resources_per_worker.get("GPU")
        ends: list[Callable[[Deployment], int]] = [lambda r: r.most, lambda r: r.fewest]
        for count in ends[: 1 + any(role.most > role.fewest for role in roles.values())]:
            counts = {name: count(role) for name, role in roles.items()}
            if (tight := self.cards.claims(roles, needs, counts, None)) is None:
                return
            if asked in (None, 0, 1):
                roomy = pack(self.cards.claims(roles, needs, counts, crowd=1) or {})
                left = self.cards.gpus - len(roomy.gpus)
                if left >= (cluster.most_workers or len(roomy.gpus)):
                    yield from self._on_whole_gpus(roomy, needs)
                yield from self._on_whole_gpus(pack(tight), needs)
            is_single = (cluster.most_workers or cluster.sequence_parallel_size) == 1
            if is_single and asked not in (0, 1):
                yield from self._on_a_share(tight, needs, asked)

    def _on_whole_gpus(self, packing: Packing, needs: Mapping[str, Need]) -> Iterator[Placement]:
        cluster, left = self.config.cluster, self.cards.gpus - len(packing.gpus)
        gpu, group = cluster.resources_per_worker.get("GPU", 1), cluster.sequence_parallel_size
        default = max(left // group * group if gpu else 0, group)
        fewest, most = cluster.worker_range or (default, default)
        if left < fewest * gpu or (gpu and self.sizes.worker(fewest) > self.worker_size):
            return
        enough = fewest
        while gpu and enough > group and self.sizes.worker(enough - group) <= self.worker_size:
            enough -= group
        layout = self.cards.layout(packing, needs, min(most, left // group * group) * int(gpu))
        yield Placement(
            fewest,
            most,
            _per_worker(self.config, gpu),
            _with_shares(self.config.deployed, packing.shares),
            enough if gpu else group,
            layout._replace(worker_size=self.worker_size),
        )

    def _on_a_share(
        self, replicas: Mapping[str, Claim], needs: Mapping[str, Need], asked: float | None
    ) -> Iterator[Placement]:
        size, training = self.cards.size, self.sizes.worker(1)
        turns = self.sizes.turns() if "policy" in replicas else None
        lends_little = turns and needs["policy"].on_each(is_roomy=True) - turns.policy < size / 10
        for taken in dict.fromkeys((None, turns) if lends_little else (turns, None)):
            if (least := share_for(taken.worker if taken else training, size)) > (asked or 1):
                continue
            packing = pack({WORKER: Claim(1, asked or least, bool(asked), 1), **replicas})
            placement = Placement(
                1,
                1,
                _per_worker(self.config, packing.shares[WORKER]),
                _with_shares(self.config.deployed, packing.shares),
                layout=self.cards.layout(packing, needs)._replace(worker_size=size, turns=taken),
            )
            fits_gpus = len(packing.gpus) <= self.cards.gpus
            has_room = training <= placement.worker_share * size * (1 + ROUNDING)
            if fits_gpus and has_room and (not taken or _is_sure_to_share(packing)):
                yield placement


def _is_sure_to_share(packing: Packing) -> bool:
    """Whether Ray can only put the worker and the policy on the same GPU."""
    shared = [gpu for gpu in packing.gpus if packing.shares[gpu[0]] < 1]
    return len(shared) == 1 and WORKER in shared[0] and shared[0].count("policy") == 1


def _gpu_counts(capacity: Capacity, preferred: Sequence[Resources]) -> list[int]:
    """The GPUs that are up on the `preferred` nodes, and then those with each further node."""
    up = int(sum(node.get("GPU", 0) for node in capacity.up if node in preferred))
    if capacity.at_most is None:
        return list(range(max(up, 1), up + MOST_ADDED + 1))
    nodes = [node for node in capacity.at_most if node.get("GPU")]
    nodes.sort(key=lambda node: (node not in preferred, node["GPU"]))
    counts = accumulate(int(node["GPU"]) for node in nodes)
    return [count for count in sorted({up, *counts}) if count >= max(up, 1)]


def _per_worker(config: TrainConfig, gpu: float, cpus: float = 1) -> dict[str, float]:
    return positive({"CPU": 0 if gpu else cpus, "GPU": gpu} | config.cluster.resources_per_worker)


def _with_shares(
    roles: Mapping[str, Deployment], shares: Mapping[str, float]
) -> dict[str, Deployment]:
    return {
        name: role if role.num_gpus is not None else replace(role, num_gpus=shares[name])
        for name, role in roles.items()
    }


def _describe_shortage(bundles: Sequence[Resources], capacity: Capacity) -> str | None:
    """What the cluster has, if the bundles can never fit on it. Otherwise None."""
    nodes = capacity.at_most
    if nodes is None or fits(bundles, nodes) or fits(bundles, capacity.up):
        return None
    there = amounts({name: total(nodes).get(name, 0) for name in total(bundles)})
    return f"{'can grow to' if capacity.can_grow else 'has'} {there} on {len(nodes)} node(s)"
