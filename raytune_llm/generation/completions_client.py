"""A client of `/v1/completions`, as vLLM serves it and as we do. Prompts are token ids."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Completion, Group
from raytune_llm.data.images.tokens import has_images
from raytune_llm.errors import UserError
from raytune_llm.external_server import ExternalServer
from raytune_llm.generation.protocol import MAX_LOG_PROBS, Request, Sample, by_prompt
from raytune_llm.models.inference import CompletionOutputs

T = TypeVar("T")

_MAX_CONCURRENT_CALLS = 32
_MAX_CHOICES = 128
_PROBE = "Unbelievable: 12345.67 tokenizers\n\tdef na\u00efve(x): \u4f60\u597d \U0001f600"


class CompletionsClient:
    def __init__(self, server: ExternalServer, template: ChatTemplate) -> None:
        """Raises if the server tokenizes a probe text differently from the template."""
        self.server = server
        cards = server.json("/v1/models")
        with self._parsing(cards):
            self.model: str = cards["data"][0]["id"]
        probe = _PROBE + template.id_to_token(template.stop_ids[0]) + "."
        (choice,) = self._complete(prompt=probe, max_tokens=1)
        with self._parsing(choice):
            server_ids = [str(id) for id in choice["prompt_token_ids"]]
        if f" {' '.join(map(str, template.encode(probe)))} " not in f" {' '.join(server_ids)} ":
            raise UserError(f"{server} has another vocabulary than the model that is trained.")

    def sample(self, requests: Sequence[Request], model: str | None = None) -> list[Sample]:
        """A prompt's requests go in one call with `n`, so that the server prefills it once."""
        longest = max((each.max_new_tokens for each in requests), default=0) or 1
        size = min(_MAX_CHOICES, MAX_LOG_PROBS // longest or 1)
        runs = [
            run[at : at + size] for run in by_prompt(requests) for at in range(0, len(run), size)
        ]
        return [
            each
            for samples in _map_concurrently(partial(self._sample, model), runs)
            for each in samples
        ]

    def read(self, groups: Sequence[Group], top_n: int) -> list[list[CompletionOutputs]]:
        """The completions' log-probs at temperature 1, with `top_n` top log-probs per token."""
        rows = [(group.prompt, each) for group in groups for each in group.completions]
        outputs = iter(_map_concurrently(lambda row: self._read(row[0], row[1], top_n), rows))
        return [[next(outputs) for _ in group.completions] for group in groups]

    def tempers_log_probs(self) -> bool:
        """Whether its log-probs come after temperature and top-k. Then top-k 1 gives only 0."""
        (sample,) = self.sample([Request(list(range(10, 18)), 8, top_k=1, seed=0)])
        return not any(sample.log_probs)

    def _sample(self, model: str | None, run: list[Request]) -> list[Sample]:
        request = run[0]
        if request.grammar:
            raise UserError("An external server is sent no constraint on its output.")
        choices = self._complete(
            model=model or self.model,
            prompt=self._text_only(request.prompt),
            n=len(run),
            max_tokens=request.max_new_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k or -1,
            min_p=0.0,  # the server's own defaults must not apply
            repetition_penalty=1.0,
            seed=request.seed and request.seed % 2**62,
            stop_token_ids=list(request.stop_ids),
            logprobs=0,
        )
        with self._parsing(choices):
            samples = [
                Sample(c["token_ids"], c["logprobs"]["token_logprobs"], finish=c["finish_reason"])
                for c, _ in zip(choices, run, strict=True)
            ]
            for each in samples:
                is_scored = len(each.log_probs) == len(each.ids) > 0
                if not (is_scored and each.finish in ("stop", "length")):
                    raise ValueError
        return samples

    def _read(self, prompt: list[int], completion: Completion, top_n: int) -> CompletionOutputs:
        ids = self._text_only(prompt + completion.ids)
        (choice,) = self._complete(
            prompt=[ids], max_tokens=1, temperature=1.0, prompt_logprobs=top_n
        )
        with self._parsing(choice):
            tables = choice["prompt_logprobs"][len(prompt) :]
            scored = [
                (id, {int(token): float(entry["logprob"]) for token, entry in table.items()})
                for id, weight, table in zip(
                    completion.ids, completion.weights, tables, strict=True
                )
                if weight
            ]
            top_log_probs = [
                dict(sorted(t.items(), key=lambda item: -item[1])[:top_n]) for _, t in scored
            ]
            return CompletionOutputs(
                [table[id] for id, table in scored], [], None, top_log_probs=top_log_probs
            )

    def _text_only(self, ids: list[int]) -> list[int]:
        if has_images(ids):
            raise UserError(
                f"{self.server} is sent token ids, which cannot show it an image. Leave the "
                "server out, so that the run loads that model itself."
            )
        return ids

    def _complete(self, **body: Any) -> list[Any]:
        response = self.server.json(
            "/v1/completions", {"model": self.model, "return_token_ids": True} | body
        )
        with self._parsing(response):
            return sorted(response["choices"], key=lambda choice: choice["index"])

    @contextmanager
    def _parsing(self, response: Any) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError):
            raise self.server.bad_response(response) from None


def _map_concurrently(call: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    with ThreadPoolExecutor(_MAX_CONCURRENT_CALLS) as threads:
        return list(threads.map(call, items))
