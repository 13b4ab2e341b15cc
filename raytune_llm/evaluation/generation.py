"""Having a model answer rows, and scoring its text against the labels and with rewards."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import jieba
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from rouge_chinese import Rouge

from raytune_llm.config.benchmark import EvalConfig
from raytune_llm.config.data import TemplateSettings
from raytune_llm.config.online import SideServerSettings
from raytune_llm.config.option import flat_keys
from raytune_llm.config.rewards import RewardSettings
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.serve import GeneratorConfig
from raytune_llm.config.stages import SftConfig
from raytune_llm.data.groups import Example
from raytune_llm.data.sources.find import find_plain_sources
from raytune_llm.errors import UserError
from raytune_llm.evaluation.task import BatchRunner, Scores, summarise
from raytune_llm.generation.protocol import Sample
from raytune_llm.generation.sampler import LocalSampler, load_sampler
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.origin import RESULTS_FILE
from raytune_llm.models.source import ModelSource
from raytune_llm.rewards.extraction import without_reasoning
from raytune_llm.rewards.functions import RewardFunctions, find_functions, start_functions
from raytune_llm.rewards.manager import LocalRewardModels, RewardManager
from raytune_llm.rewards.pool import FunctionPool
from raytune_llm.rewards.scorer import load_scorer
from raytune_llm.rewards.trajectory import CompletionDecoder, Trajectory
from raytune_llm.serving.batch import BatchInference, BatchWorker, Record, RowRequest
from raytune_llm.storage.location import Location
from raytune_llm.training.find_models import find_rewards
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan
from raytune_llm.training.run_folder import PREDICT_FILE, PREDICTIONS_FILE, RunFolder
from raytune_llm.user_code import UserFunction

log = logging.getLogger(__name__)


_ROWS_TO_TRY = 64
_PREFERRED_SPLITS = ("test", "validation", "train")


@dataclass(frozen=True)
class GenerationTask:
    answering: BatchInference
    rewards: RewardSettings = RewardSettings()
    servers: SideServerSettings = SideServerSettings()
    functions: dict[str, UserFunction] = field(default_factory=dict)
    reward_models: list[ModelSource] = field(default_factory=list)
    specimens: list[Example] = field(default_factory=list)  # a row with each set of columns

    @classmethod
    def of(cls, config: EvalConfig) -> "GenerationTask":
        """The first rows are read, and the reward functions tried on them."""
        sources = find_plain_sources(config.data, _PREFERRED_SPLITS)
        answering = BatchInference.build(config, sources, config.replicas.seed)
        specimens: dict[tuple[str, ...], Example] = {}
        for source in sources:
            alone = replace(answering, sources=[source])
            records, asked = alone.prepare(list(islice(alone.items(), _ROWS_TO_TRY)))
            if not asked:
                raise UserError("{row} cannot be answered: {error}".format(**records[0]))
            specimens |= {tuple(each.example.columns): each.example for each in asked}
        rewards = config.rewards
        functions = find_functions(rewards.reward_funcs, flat_keys(config))
        models = find_rewards(rewards, config.model, answering.model)
        exam = cls(answering, rewards, config.servers, functions, models, list(specimens.values()))
        if rewards.reward_funcs:
            with closing(exam._pool()) as pool:
                exam._tried(pool)
        return exam

    @property
    def config(self) -> GeneratorConfig:
        return self.answering.config

    def items(self) -> Iterator[Any]:
        return self.answering.items()

    def start(self, hardware: Hardware) -> BatchWorker:
        """The reward models load first, since the sampler's cache sizes itself by what is left."""
        scorers = [load_scorer(model, hardware) for model in self.reward_models]
        functions = self._tried(self._pool()) if self.rewards.reward_funcs else None
        template, panel = (
            self.answering.processor.template,
            LocalRewardModels(scorers) if scorers else None,
        )
        judge = RewardManager.build(self.rewards, self.servers, template, functions, panel)
        sampler = load_sampler(self.answering.model, self.config.sampler, hardware)
        return partial(self._answer, sampler, judge, CompletionDecoder(template))

    def mark(self, records: list[Record], folder: Location) -> Scores:
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        (folder / PREDICTIONS_FILE).write(lines.encode(errors="backslashreplace"))
        if failed := [record for record in records if "error" in record]:
            first = "{row}: {error}".format(**failed[0])
            if len(failed) == len(records):
                raise UserError(f"No row could be scored. {first}")
            log.warning("%d of %d rows lack a score. %s", len(failed), len(records), first)
        if cut := sum(record.get("finish_reason") == "length" for record in records):
            log.warning("%d of %d answers were cut by `max_new_tokens`.", cut, len(records))
        names = [*METRICS, *(f"rewards/{name}" for name in self.rewards.names)]
        names += ["reward"] * (self.rewards.count > 1)
        marks = {name: [each.get("scores", {}).get(name) for each in records] for name in names}
        return {name: own for name, own in marks.items() if any(v is not None for v in own)}

    def _pool(self) -> FunctionPool:
        return start_functions(self.rewards, self.functions, self.config.generation.max_new_tokens)

    def _tried(self, pool: FunctionPool) -> RewardFunctions:
        names = self.rewards.names[: len(self.rewards.reward_funcs)]
        width = self.rewards.reward_num_workers
        functions = RewardFunctions(names, pool, width, self.specimens, total_steps=0, group_size=1)
        functions.dry_run()
        return functions

    def _answer(
        self,
        sampler: LocalSampler,
        judge: RewardManager,
        decoder: CompletionDecoder,
        items: list[Any],
    ) -> list[Record]:
        records, answered = self.answering.generate(items, sampler)
        attempts = [_attempt(decoder, *pair) for pair in answered]
        judge.score([[attempt] for attempt in attempts], 0)
        tokenizer = self.answering.processor.template.tokenizer
        for ((record, _, request, _), _), attempt in zip(answered, attempts, strict=True):
            record["prompt"] = tokenizer.decode(request.prompt, skip_special_tokens=False)
            label = without_reasoning(record.get("label", ""))
            scores = overlap(without_reasoning(record["predict"]), label) if label else {}
            record["scores"] = scores | {f"rewards/{k}": v for k, v in attempt.rewards.items()}
            if attempt.failure:
                record["error"] = attempt.failure
            elif self.rewards.count > 1:
                record["scores"]["reward"] = attempt.reward
        return records


def _attempt(decoder: CompletionDecoder, asked: RowRequest, sample: Sample) -> Trajectory:
    text = decoder.text(asked.request.prompt, sample.ids, sample.stopped)
    turns, weights = [{"role": "assistant", "content": text}], [1.0] * len(sample.ids)
    return Trajectory(asked.example, sample.ids, weights, [], turns, text, not sample.stopped)


_ROUGES = ("rouge-1", "rouge-2", "rouge-l")
METRICS = ("bleu-4", *_ROUGES)

jieba.setLogLevel(logging.WARNING)


def overlap(answer: str, label: str) -> dict[str, float]:
    """BLEU counts characters and ROUGE words, so that both serve for Chinese."""
    bleu = sentence_bleu(
        [list(label)], list(answer), smoothing_function=SmoothingFunction().method3
    )
    found = {"bleu-4": bleu} | dict.fromkeys(_ROUGES, 0.0)
    if answer.strip() and label.strip():
        usual = sys.getrecursionlimit()
        sys.setrecursionlimit(usual + len(answer) + len(label))  # it recurses once for each word
        try:
            (scores,) = Rouge().get_scores(" ".join(jieba.cut(answer)), " ".join(jieba.cut(label)))
        finally:
            sys.setrecursionlimit(usual)
        found |= {name: scores[name]["f"] for name in _ROUGES}
    return {name: 100.0 * value for name, value in found.items()}


def predict_after(job: Job, plan: Plan, spread: BatchRunner) -> Record:
    """Gives the run's final metrics, with the new ones."""
    config = job.config
    assert isinstance(config, SftConfig)
    model, chat = config.model, config.chat
    if config.evaluation.do_train:  # the folder knows its base and its template
        model, chat = model.of_another(job.folder.name), TemplateSettings()
    speaking = GeneratorConfig(
        model=model, chat=chat, generation=config.generation, sampler=SamplerSettings()
    )
    sources = job.sources["train" if plan.to_answer else "eval"]
    answering = BatchInference.build(speaking, sources, config.run.seed)
    exam = GenerationTask(replace(answering, only=plan.to_answer))
    folder, records = RunFolder(job.folder), list(spread(exam))
    with folder.staging() as draft:
        marks = exam.mark(records, Location(str(draft)))

    found = {f"predict_{name}": summarise(values)["mean"] for name, values in marks.items()}
    log.info("%s", ", ".join(f"{name} {value:.4g}" for name, value in found.items()))
    results = folder.read_json(RESULTS_FILE) | found
    folder.write_json(PREDICT_FILE, found)
    folder.write_json(RESULTS_FILE, results)
    return results
