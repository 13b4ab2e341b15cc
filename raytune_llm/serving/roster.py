"""Which model answers to which name, as adapters are loaded and unloaded."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple, Protocol

from raytune_llm.config.option import user_path
from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.rewards.scorer import Scorable, Score
from raytune_llm.serving.lineup import Lineup, Store, public_name
from raytune_llm.serving.refusals import Refusal
from raytune_llm.serving.schema import LoadRequest
from raytune_llm.serving.speaker import Speaker

MAX_ADAPTERS = 256
REFERENCE = "reference"


class Backend(Protocol):
    """A deployment. Each has the methods of its role."""

    async def sample(self, requests: Sequence[Request]) -> list[Sample]: ...

    def stream(self, requests: Sequence[Request]) -> AsyncGenerator[dict[int, Sample], None]: ...

    async def score(self, items: Sequence[Scorable], max_length: int | None) -> list[Score]: ...


class Served(NamedTuple):
    speaker: Speaker
    backend: Backend


class Roster:
    def __init__(self, lineup: Lineup, backends: dict[str, Backend], store: Store) -> None:
        self._lineup, self._store, self.backends = lineup, store, backends
        speakers = lineup.speakers(store)
        self._served = {name: Served(each, backends["policy"]) for name, each in speakers.items()}
        self._fixed = set(speakers) - set(lineup.config.served.adapters)
        if lineup.reference:
            if REFERENCE in speakers:
                raise UserError(f"`ref_model` is served as {REFERENCE}, so no other model can be.")
            speaker = Speaker.of(REFERENCE, lineup.reference, lineup.config)
            self._served[REFERENCE] = Served(speaker, backends[REFERENCE])
            self._fixed.add(REFERENCE)
        self.reward_name = public_name(lineup.reward) if lineup.reward else None
        self._one_load = asyncio.Lock()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self._served, self.reward_name])))

    def find(self, name: str | None) -> Served:
        """With no name, the policy."""
        if found := self._served.get(name or self.names[0]):
            return found
        if name in (None, self.reward_name):
            raise Refusal(405, f"{self.reward_name} only scores. Use /v1/score/evaluation.")
        raise self.unknown(name or "")

    def unknown(self, name: str) -> Refusal:
        message = f"There is no model `{name:.200}`. Choose from: {', '.join(self.names)}."
        return Refusal(404, message, code="model_not_found", param="model")

    async def load(self, asked: LoadRequest) -> None:
        name = asked.lora_name
        folder = self._allowed_folder(asked.lora_path or name)
        async with self._one_load:
            if name in self._fixed or (name in self.names and not asked.load_inplace):
                raise Refusal(400, f"The name {name} is taken.", param="lora_name")
            if name not in self._served and len(self._served) >= MAX_ADAPTERS:
                raise Refusal(400, f"{MAX_ADAPTERS} models are served already. Unload one.")
            speaker = await asyncio.to_thread(self._lineup.adapter, name, folder, self._store)
            self._served[name] = Served(speaker, self.backends["policy"])

    def unload(self, name: str) -> None:
        """Requests that have begun keep their adapter."""
        self._allowed_root()
        if name in self._fixed:
            raise Refusal(400, f"{name} is not an adapter, and stays.", param="lora_name")
        if not self._served.pop(name, None):
            raise self.unknown(name)

    def _allowed_root(self) -> str:
        if not (root := self._lineup.config.api.adapter_dir):
            raise Refusal(403, "Adapters cannot be changed, because `adapter_dir` is not set.")
        return root

    def _allowed_folder(self, given: str) -> str:
        root = user_path(self._allowed_root()).resolve()
        try:
            folder = (root / given).resolve(strict=True)
        except (OSError, ValueError, RuntimeError):
            folder = root
        if root not in folder.parents or not folder.is_dir():  # one answer, whatever lies outside
            raise Refusal(404, f"`adapter_dir` holds no folder `{given:.200}`.", param="lora_path")
        return str(folder)
