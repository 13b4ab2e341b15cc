"""Our replicas as a model of lm-eval's.

lm-eval builds the requests of all tasks, and then asks for one type at a time. The first call
computes every type in one batch job, so the weights load once.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from raytune_llm.evaluation.harness.encoder import Encoder, Work
from raytune_llm.evaluation.task import BatchRunner
from raytune_llm.evaluation.token_job import Item, TokenJob
from raytune_llm.serving.batch import Record

log = logging.getLogger(__name__)


class BatchModel(LM):
    def __init__(self, encoder: Encoder, tasks: Iterable[Any], run_batch: BatchRunner) -> None:
        super().__init__()
        self._encoder, self._tasks, self._run_batch = encoder, tasks, run_batch
        self._responses: dict[int, list[Any]] = {}  # by id of the request, one for each repeat
        self.is_running = False  # if so, an error is ours and not a task's

    @property
    def has_responded(self) -> bool:
        return bool(self._responses)

    @property
    def tokenizer_name(self) -> str:
        return self._encoder.tokenizer_name

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._encoder.apply_chat_template(chat_history, add_generation_prompt)

    def loglikelihood(self, requests: list[Instance]) -> list[Any]:
        self._responses = self._responses or self._respond_to_all()
        return [self._responses[id(each)].pop(0) for each in requests]

    loglikelihood_rolling = generate_until = loglikelihood

    def _respond_to_all(self) -> dict[int, list[Any]]:
        self.is_running = True
        by_type: dict[str, list[Instance]] = defaultdict(list)
        for request in (each for task in self._tasks for each in task.instances):
            by_type[request.request_type] += [request] * request.repeats
        works: list[tuple[Instance, Work]] = []
        for kind, requests in by_type.items():
            encoded = getattr(self._encoder, kind)(requests, disable_tqdm=True)
            works += zip(requests, encoded, strict=True)
        items = [item for _, work in works for item in work.items]
        if truncated := self._encoder.truncated:
            log.warning(
                "%d of %d prompts were too long, and lost their start.", truncated, len(items)
            )
        records, responses = self._run(items), defaultdict(list)
        _warn_of_cut_answers(items, records)
        for request, work in works:
            responses[id(request)].append(work.read([records[id(item)] for item in work.items]))
        self.is_running = False
        return responses

    def _run(self, items: list[Item]) -> dict[int, Record]:
        """By id of the item. Sorted, those with one prefix reach one replica together."""
        encoder = self._encoder
        items = sorted(items, key=lambda each: ("scored" in each, each["prompt"]))
        job = TokenJob(encoder.config, encoder.model, encoder.processor.defaults, items)
        return dict(zip(map(id, items), self._run_batch(job), strict=True))


def _warn_of_cut_answers(items: list[Item], records: dict[int, Record]) -> None:
    """A task's limit, often 256 tokens, can end a model's reasoning before its answer."""
    written = [item for item in items if "max_new_tokens" in item]
    if cut := sum(len(records[id(item)]["ids"]) >= item["max_new_tokens"] for item in written):
        log.warning("%d of %d completions reached `max_new_tokens`.", cut, len(written))
