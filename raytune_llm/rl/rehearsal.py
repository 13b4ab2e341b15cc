"""What can be found wrong with an online run once its rows are known, before any weights load."""

from collections.abc import Sequence
from contextlib import closing

from raytune_llm.config.online_stages import GkdConfig
from raytune_llm.config.teacher import TeacherSettings
from raytune_llm.data.groups import Example
from raytune_llm.errors import UserError
from raytune_llm.rl.rewarding import load_functions, reward_functions
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan


def rehearse(job: Job, plan: Plan) -> None:
    config = job.config
    if "functions" in config.roles:
        with closing(load_functions(job)) as pool:
            pool.start()
            reward_functions(job, plan, pool)
    if config.teacher.routes:
        teachers_of(plan.specimens, config.teacher)
    is_own_teacher = isinstance(config, GkdConfig) and not config.teacher.is_given
    if is_own_teacher and not any("teacher_prompt" in row.columns for row in plan.specimens):
        raise UserError(
            "A model learns nothing from itself on the same prompt. Set `teacher_model` or "
            "`teacher_model_server`, or give the rows a `teacher_prompt`."
        )


def teachers_of(examples: Sequence[Example], settings: TeacherSettings) -> list[int]:
    """For each row, the number of its server."""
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
