"""A sweep from start to end, on the driver: Ray Tune runs the trials that our ledger gives it."""

import logging
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from raytune_llm.cluster.connect import connected
from raytune_llm.cluster.failures import user_errors_unwrapped
from raytune_llm.cluster.placement import Placement, count_side_by_side, place
from raytune_llm.cluster.reserve import wait_until_free
from raytune_llm.cluster.searcher import LedgerSearcher
from raytune_llm.cluster.trial import SCORE, SHARE, TrialDriver
from raytune_llm.cluster.trial_work import Workshop
from raytune_llm.environment import environment
from raytune_llm.errors import UserError
from raytune_llm.nodes import Capacity, find_capacity
from raytune_llm.search.results import write_results
from raytune_llm.search.sweep import Sweep
from raytune_llm.search.table import LiveTable

log = logging.getLogger(__name__)

_TUNE_ENV = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # it would move a stopped trial away from its tracker's store
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # a trial that fails has no score
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "86400",  # its spelling; workers wait, and say so
}


def sweep_on_ray(sweep: Sweep, lock_token: str) -> dict[str, Any]:
    with ExitStack() as stack:
        stack.enter_context(user_errors_unwrapped())
        stack.enter_context(connected(dashboard=False))
        typical = replace(sweep.job, config=sweep.config_of_typical())
        capacity = find_capacity()
        placement = place(typical.config, capacity)
        at_once = _count_at_once(sweep, placement, capacity)
        log.info(
            "A %s search of up to %d trials, %d at once, for the %s %s. Each has %s.",
            *(sweep.points.search, sweep.points.count, at_once),
            *(
                "lowest" if sweep.ledger.metric.mode == "min" else "highest",
                sweep.ledger.metric.name,
            ),
            placement.describe(),
        )
        workshop = Workshop(sweep, placement, lock_token, at_once)
        wait_until_free([{"CPU": 1}], typical.config.cluster.resource_timeout)  # for Ray Data
        sweep.ledger.start(sweep.job, workshop.look_at_data())
        if placement.roles:
            from raytune_llm.cluster.deploy import deployed  # slow, and most sweeps need none

            deployments = stack.enter_context(deployed(typical, placement))
            deployments.wait_until_running()
            workshop.deployments = deployments.address
        table = LiveTable(sweep.ledger, sweep.space)
        with table.shown():
            _tune(sweep, LedgerSearcher(sweep, workshop, table, at_once), stack)
    return write_results(sweep)


def _count_at_once(sweep: Sweep, placement: Placement, capacity: Capacity) -> int:
    asked = sweep.settings.max_concurrent_trials
    if not asked and not sweep.job.config.cluster.resources_per_worker.get("CPU"):
        asked = None if "GPU" in placement.per_worker else 1  # that one uses all of the cores
    most = min(asked or sweep.points.count, sweep.points.count)
    nodes = capacity.at_most if sweep.settings.max_concurrent_trials else capacity.up
    return most if nodes is None else max(count_side_by_side(placement, nodes, most), 1)


def _tune(sweep: Sweep, searcher: LedgerSearcher, stack: ExitStack) -> None:
    stack.enter_context(environment(_TUNE_ENV))
    # A trial's driver holds no resource to speak of, and is beside the sweep's.
    beside = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    tuner = tune.Tuner(
        tune.with_resources(TrialDriver, tune.PlacementGroupFactory([beside])),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=_scheduler(sweep) if sweep.stops_early else None,
            num_samples=-1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=stack.enter_context(
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            ),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    tuner.fit()
    if not searcher.is_done:  # Tune takes Ctrl-C as a reason to return
        raise UserError(searcher.lack) if searcher.lack else KeyboardInterrupt


def _scheduler(sweep: Sweep) -> ASHAScheduler:
    """It is told of the trials that ended before the sweep was resumed."""
    settings = sweep.settings
    scheduler: Any = ASHAScheduler(
        time_attr=SHARE,
        metric=SCORE,
        mode=sweep.ledger.metric.mode,
        max_t=1,
        grace_period=settings.grace_period,
        reduction_factor=settings.reduction_factor,
        stop_last_trials=False,
    )
    for trial in (each for each in sweep.ledger.trials if each.status != "running"):
        scheduler.on_trial_add(None, past := SimpleNamespace(trial_id=trial.name))
        for _, share, score in trial.evaluations:
            scheduler.on_trial_result(None, past, {SHARE: share, SCORE: score})
    return scheduler
