"""The settings of a teacher, and of distillation from one."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from raytune_llm.config.option import option
from raytune_llm.config.paths import is_url
from raytune_llm.config.syntax import parse_yaml
from raytune_llm.errors import UserError


class Route(NamedTuple):
    url: str
    tags: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class TeacherSettings:
    teacher_model: str | None = option(
        None, help="A model with the same vocabulary (gkd's default: the student).", min_length=1
    )
    teacher_adapters: tuple[str, ...] = option((), help="Its adapters, in order.")
    teacher_model_revision: str | None = option(None, help="Its branch, tag or commit.")
    teacher_model_server: str | list[dict[str, Any]] | None = option(
        None, help='In its place, a server\'s URL, or several as [{"url": ..., "tags": [...]}].'
    )
    teacher_tag_key: str = option("dataset", help="The column that those tags are looked up in.")

    @property
    def is_given(self) -> bool:
        return bool(self.teacher_model) or self.teacher_model_server is not None

    @property
    def routes(self) -> list[Route]:
        given: Any = self.teacher_model_server
        if given is None:
            return []
        try:
            if isinstance(given, str):
                given = [{"url": given}] if is_url(given) else parse_yaml(given)
            routes = [_route(**entry) for entry in given]
        except (TypeError, AttributeError, ValueError):
            routes = []
        if not (routes and all(is_url(route.url) for route in routes)):
            raise UserError(
                "`teacher_model_server` must be a URL that starts with http:// or https://, or a "
                'list such as [{"url": "http://a:8000", "tags": ["math"]}, ...].'
            )
        return routes


def _route(url: str, tags: Any = ()) -> Route:
    return Route(url.strip(), tuple(map(str, [tags] if isinstance(tags, str) else tags)))


@dataclass(frozen=True, kw_only=True)
class GkdSettings:
    lmbda: float = option(
        0.5, help="The chance that a step trains on the student's own answers.", ge=0, le=1
    )
    beta: float = option(
        0.5, help="From 0, KL(teacher || student), to 1, KL(student || teacher).", ge=0, le=1
    )
    sft_alpha: float = option(0.0, help="Adds this much cross-entropy on the rows' answers.", ge=0)
    seq_kd: bool = option(False, help="The other steps train on the teacher's answers.")
    gkd_logits_topk: int | None = option(
        None, help="Compare only this many of the teacher's likeliest tokens.", ge=1
    )

    @property
    def reads_answers(self) -> bool:
        return self.lmbda < 1 and not self.seq_kd
