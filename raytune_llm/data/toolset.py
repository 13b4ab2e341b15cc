"""The schemas of a run's `tools` and environments, and which of them a row is shown."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raytune_llm.data.groups import Tool
from raytune_llm.errors import BadRow

ENVIRONMENT = "environment"  # the column that chooses among several


@dataclass(frozen=True)
class Toolset:
    schemas: Mapping[str | None, list[Tool]]  # by environment; under None if rows choose none
    has_environments: bool  # whose `reset` may write the prompt

    def environment_of(self, columns: Mapping[str, Any]) -> str | None:
        if None in self.schemas:
            return None
        if (name := columns.get(ENVIRONMENT)) is None or str(name) not in self.schemas:
            raise BadRow(
                "unknown environment",
                f"its `{ENVIRONMENT}` is {name!r:.80}, and `environment_factory` has "
                f"{', '.join(map(str, self.schemas))}",
            )
        return str(name)
