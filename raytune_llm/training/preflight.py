"""Checks of an online run that need its rows, made before any weights load. No torch.

They start the reward functions and route rows to teachers with the same code that the run uses.
"""

import logging
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from raytune_llm.config.grpo import GrpoConfig
from raytune_llm.config.online_stages import GkdConfig, OnlineConfig
from raytune_llm.config.rewards import BUILT_IN_REWARDS, RewardSettings
from raytune_llm.config.teacher import TeacherSettings
from raytune_llm.data.chat.probe import QUESTION
from raytune_llm.data.chat.reply_format import find_reply_format
from raytune_llm.data.groups import Example
from raytune_llm.data.toolset import Toolset
from raytune_llm.errors import BadRow, UserError
from raytune_llm.rewards.functions import RewardFunctions, start_functions
from raytune_llm.rewards.pool import FunctionPool, FunctionRunner
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan

log = logging.getLogger(__name__)


def preflight(job: Job, plan: Plan) -> None:
    config = job.config
    if job.probe.toolset:
        _check_tools(job, job.probe.toolset)
    if "functions" in config.roles:
        with closing(load_functions(job)) as pool:
            pool.start()
            functions = reward_functions(job, plan, pool)
        if job.probe.toolset:
            _warn_of_lengths(config.rewards, functions.measuring)
    if config.teacher.routes:
        teacher_servers_of(plan.probe_rows, config.teacher)
    is_self_distillation = isinstance(config, GkdConfig) and not config.teacher.is_given
    if is_self_distillation and not any("teacher_prompt" in row.columns for row in plan.probe_rows):
        raise UserError(
            "A model learns nothing from itself on the same prompt. Set `teacher_model` or "
            "`teacher_model_server`, or give the rows a `teacher_prompt`."
        )


def _warn_of_lengths(rewards: RewardSettings, measuring: set[str]) -> None:
    """With tools TRL always gives messages, so the same function means something else there."""
    for name, reference in zip(rewards.names, rewards.reward_funcs, strict=False):
        if name in measuring and reference not in BUILT_IN_REWARDS:
            log.warning(
                "The reward %s takes the `len` of a completion or a prompt, which counts its last "
                "turn's characters. In TRL it counts turns: for those, use `messages`.",
                name,
            )


def _check_tools(job: Job, toolset: Toolset) -> None:
    config, template = job.config, job.template
    own = set(job.probe.reward_names.values())
    if not (config.rewards.count or config.teacher.is_given):
        lacking = toolset.schemas.keys() - job.probe.reward_names.keys()
        if lacking:
            name = "".join(f" `{each}`" for each in sorted(filter(None, lacking))[:1])
            raise UserError(
                f"The environment{name} has no `get_reward`. Add one, or set `reward_funcs` or "
                "`reward_model`."
            )
    if taken := own.intersection(config.rewards.names):
        raise UserError(f"A reward and an environment are both named {min(taken)}. Rename one.")
    for schemas in filter(None, toolset.schemas.values()):
        try:
            text = template.render([QUESTION], schemas, add_generation_prompt=True)
        except BadRow as error:
            raise UserError(f"The chat template cannot show the tools: {error.detail}.") from None
        is_shown = all(each["function"]["name"] in text for each in schemas)
        if not (is_shown and find_reply_format(template).calls):
            fault = "writes tool calls in a form that cannot be parsed"
            raise UserError(
                f"The chat template {fault if is_shown else 'does not show the tools'}. Choose "
                "another `template`, such as chatml."
            )


def teacher_servers_of(examples: Sequence[Example], settings: TeacherSettings) -> list[int]:
    """For each row, the index of its teacher server."""
    routes, key = settings.routes, settings.teacher_tag_key
    if len(routes) == 1:
        return [0] * len(examples)
    owners, found = {tag: n for n, route in enumerate(routes) for tag in route.tags}, []
    for example in examples:
        tag = example.columns.get(key, example.dataset if key == "dataset" else None)
        if tag is None or str(tag) not in owners:
            raise UserError(
                f"{example.place}: its `{key}` is {tag!r}, and the teacher servers' tags are "
                f"{', '.join(owners)}."
            )
        found.append(owners[str(tag)])
    return found


def load_functions(job: Job, hardware: Any = None) -> FunctionPool:
    """It takes `hardware` only because every role's loader does."""
    config = job.config
    assert isinstance(config, OnlineConfig)
    scheduler = config.turns.multi_turn_scheduler
    return start_functions(config.rewards, job.functions, config.max_sampled_tokens, scheduler)


def reward_functions(job: Job, plan: Plan, pool: FunctionRunner) -> RewardFunctions:
    """The run's reward functions, after a dry run on a row with each set of columns."""
    config, rewards = job.config, job.config.rewards
    names = rewards.names[: len(rewards.reward_funcs)]
    width = rewards.reward_num_workers * config.deployments.functions.most
    size = config.groups.num_generations if isinstance(config, GrpoConfig) else 1
    functions = RewardFunctions(names, pool, width, plan.probe_rows, plan.total_steps, size)
    functions.has_environments = bool(config.turns.environment_factory)
    functions.dry_run()
    return functions
