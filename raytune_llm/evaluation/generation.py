"""The generation task: a model completes each row, and BLEU, ROUGE and rewards score the text."""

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

from raytune_llm.config.benchmark import EvalConfig, PassAtSettings
from raytune_llm.config.data import TemplateSettings
from raytune_llm.config.online import ExternalServerSettings
from raytune_llm.config.option import flat_keys
from raytune_llm.config.paths import is_url
from raytune_llm.config.rewards import RewardSettings
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.serve import GeneratorConfig
from raytune_llm.config.stages import SftConfig
from raytune_llm.data.groups import Example
from raytune_llm.data.images.tokens import text_with_images
from raytune_llm.data.sources.find import find_plain_sources
from raytune_llm.errors import UserError
from raytune_llm.evaluation.row_metrics import EXACT_MATCH, TOOL_CALL_ACCURACY, by_row, same_calls
from raytune_llm.evaluation.task import BatchRunner, Scores, summarise
from raytune_llm.generation.protocol import Sample
from raytune_llm.generation.sampler import LocalSampler, load_sampler
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.origin import RESULTS_FILE
from raytune_llm.models.source import ModelSource
from raytune_llm.openai_api.images import image_refusal
from raytune_llm.rewards.extraction import without_reasoning
from raytune_llm.rewards.functions import RewardFunctions, find_functions, start_functions
from raytune_llm.rewards.manager import LocalRewardModels, RewardManager
from raytune_llm.rewards.pool import FunctionPool
from raytune_llm.rewards.scorer import load_scorer, require_scoring_images
from raytune_llm.rewards.trajectory import CompletionDecoder, Trajectory
from raytune_llm.serving.batch import FIRST_ROWS, BatchInference, BatchWorker, Record, RowRequest
from raytune_llm.storage.location import Location
from raytune_llm.training.find_models import find_rewards
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan
from raytune_llm.training.run_folder import PREDICT_FILE, PREDICTIONS_FILE, RunFolder
from raytune_llm.user_code import UserFunction

log = logging.getLogger(__name__)


_PREFERRED_SPLITS = ("test", "validation", "train")
_ROUGES = ("rouge-1", "rouge-2", "rouge-l")
_OVERLAP_METRICS = ("bleu-4", *_ROUGES)

jieba.setLogLevel(logging.WARNING)


@dataclass(frozen=True)
class GenerationTask:
    """The EvalTask of `eval_dataset`, and of `predict_with_generate` after training."""

    inference: BatchInference
    rewards: RewardSettings = RewardSettings()
    servers: ExternalServerSettings = ExternalServerSettings()
    functions: dict[str, UserFunction] = field(default_factory=dict)
    reward_models: list[ModelSource] = field(default_factory=list)
    sample_rows: list[Example] = field(default_factory=list)  # one for each set of columns
    pass_at: PassAtSettings = PassAtSettings()

    @classmethod
    def of(cls, config: EvalConfig) -> "GenerationTask":
        """Checks the first rows, and dry-runs the reward functions on them. Loads no model."""
        sources = find_plain_sources(config.data, config.model, _PREFERRED_SPLITS)
        inference = BatchInference.build(config, sources, config.replicas.seed)
        if config.pass_at.samples > 1:
            inference = replace(inference, processor=replace(inference.processor, do_sample=True))
        sample_rows: dict[tuple[str, ...], Example] = {}
        for source in sources:
            one_source = replace(inference, sources=[source])
            records, prepared = one_source.prepare(list(islice(one_source.items(), FIRST_ROWS)))
            if not prepared:
                raise UserError("{row} cannot be evaluated: {error}".format(**records[0]))
            sample_rows |= {tuple(each.example.columns): each.example for each in prepared}
        rewards = config.rewards
        functions = find_functions(rewards.reward_funcs, flat_keys(config))
        models = find_rewards(rewards, config.model, inference.model)
        if inference.model.uses_towers:
            refusal = _rewards_image_refusal(rewards, models)
            inference = inference.refusing_images(refusal)
            models = [replace(each, uses_towers=not refusal) for each in models]
        rows = list(sample_rows.values())
        task = cls(inference, rewards, config.servers, functions, models, rows, config.pass_at)
        if rewards.reward_funcs:
            with closing(task._start_pool()) as pool:
                task._checked_functions(pool)
        return task

    @property
    def config(self) -> GeneratorConfig:
        return self.inference.config

    @property
    def models(self) -> list[ModelSource]:
        return [self.inference.model, *self.reward_models]

    def items(self) -> Iterator[Any]:
        """A row's completions follow one another. Each has its own index, and so its own seed."""
        samples = self.pass_at.samples
        for index, *row in self.inference.items():
            yield from ((index * samples + number, *row) for number in range(samples))

    def start(self, hardware: Hardware) -> BatchWorker:
        """Loads the reward models first: the sampler sizes its KV cache by the memory left."""
        scorers = [load_scorer(model, hardware) for model in self.reward_models]
        functions = (
            self._checked_functions(self._start_pool()) if self.rewards.reward_funcs else None
        )
        models = LocalRewardModels(scorers) if scorers else None
        template = self.inference.processor.template
        manager = RewardManager.build(self.rewards, self.servers, template, functions, models)
        sampler = load_sampler(self.inference.model, self.config.sampler, hardware)
        return partial(self._generate_and_score, sampler, manager, CompletionDecoder(template))

    def run(self, run_batch: BatchRunner, folder: Location) -> Scores:
        return self.score(list(run_batch(self)), folder)

    def score(self, records: list[Record], folder: Location) -> Scores:
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        (folder / PREDICTIONS_FILE).write(lines.encode(errors="backslashreplace"))
        if failed := [record for record in records if "error" in record]:
            first = "{row}: {error}".format(**failed[0])
            if len(failed) == len(records):
                raise UserError(f"No row could be scored. {first}")
            unit = "completions" if self.pass_at.samples > 1 else "rows"
            log.warning("%d of %d %s lack a score. %s", len(failed), len(records), unit, first)
        if truncated := sum(record.get("finish_reason") == "length" for record in records):
            log.warning(
                "%d of %d completions were truncated by `max_new_tokens`.", truncated, len(records)
            )
        names = [*_OVERLAP_METRICS, EXACT_MATCH, TOOL_CALL_ACCURACY]
        names += [f"rewards/{name}" for name in self.rewards.names]
        names += ["reward"] * (self.rewards.count > 1)
        scores = {name: [each.get("scores", {}).get(name) for each in records] for name in names}
        found = by_row(scores, self.pass_at.samples, self.pass_at.ks)
        if self.pass_at.ks and not any("/pass@" in name for name in found):
            log.warning("There is no pass@k: it needs a reference, or a reward of only 0 and 1.")
        return found

    def _start_pool(self) -> FunctionPool:
        return start_functions(self.rewards, self.functions, self.config.generation.max_new_tokens)

    def _checked_functions(self, pool: FunctionPool) -> RewardFunctions:
        names = self.rewards.names[: len(self.rewards.reward_funcs)]
        width = self.rewards.reward_num_workers
        functions = RewardFunctions(
            names, pool, width, self.sample_rows, total_steps=0, group_size=1
        )
        functions.dry_run()
        return functions

    def _generate_and_score(
        self,
        sampler: LocalSampler,
        manager: RewardManager,
        decoder: CompletionDecoder,
        items: list[Any],
    ) -> list[Record]:
        records, generated = self.inference.generate(items, sampler)
        trajectories = [_trajectory(decoder, *pair) for pair in generated]
        manager.score([[trajectory] for trajectory in trajectories], 0)
        decode = partial(
            self.inference.processor.template.tokenizer.decode, skip_special_tokens=False
        )
        for (prepared, _), trajectory in zip(generated, trajectories, strict=True):
            record, example, request, _ = prepared
            record["prompt"] = text_with_images(request.prompt, decode)
            scores = _against_reference(record, bool(example.tools))
            record["scores"] = scores | {f"rewards/{k}": v for k, v in trajectory.rewards.items()}
            if trajectory.failure:
                record["error"] = trajectory.failure
            elif self.rewards.count > 1:
                record["scores"]["reward"] = trajectory.reward
        return records


def _against_reference(record: Record, has_tools: bool) -> dict[str, float]:
    """A row that offers tools and whose reference calls none is right only if none is called."""
    label, text = without_reasoning(record.get("label", "")), without_reasoning(record["predict"])
    scores = bleu_and_rouge(text, label) | {EXACT_MATCH: float(text == label)} if label else {}
    expected = record.get("label_tool_calls", [])
    if expected or (has_tools and "label" in record):
        scores[TOOL_CALL_ACCURACY] = float(same_calls(record.get("tool_calls", []), expected))
    return scores


def _rewards_image_refusal(rewards: RewardSettings, models: list[ModelSource]) -> str | None:
    """No reward model may score a conversation without its images."""
    if any(map(is_url, rewards.reward_model)):
        return "A reward server is sent only text. Give its model as `reward_model`."
    for model in models:
        if refusal := image_refusal(model):
            return refusal
        try:
            if model.stage != "rm":
                require_scoring_images(model)
        except UserError as error:
            return str(error)
    return None


def _trajectory(decoder: CompletionDecoder, prepared: RowRequest, sample: Sample) -> Trajectory:
    text = decoder.text(prepared.request.prompt, sample.ids, sample.stopped)
    turns, weights = [{"role": "assistant", "content": text}], [1.0] * len(sample.ids)
    return Trajectory(prepared.example, sample.ids, weights, [], turns, text, not sample.stopped)


def bleu_and_rouge(prediction: str, label: str) -> dict[str, float]:
    """BLEU-4 and ROUGE from 0 to 100, as LLaMA-Factory defines them.

    BLEU counts characters and ROUGE counts jieba's words, so that both work for Chinese.
    """
    bleu = sentence_bleu(
        [list(label)], list(prediction), smoothing_function=SmoothingFunction().method3
    )
    found = {"bleu-4": bleu} | dict.fromkeys(_ROUGES, 0.0)
    if prediction.strip() and label.strip():
        limit = sys.getrecursionlimit()
        # Rouge recurses once for each word.
        sys.setrecursionlimit(limit + len(prediction) + len(label))
        try:
            (scores,) = Rouge().get_scores(
                " ".join(jieba.cut(prediction)), " ".join(jieba.cut(label))
            )
        finally:
            sys.setrecursionlimit(limit)
        found |= {name: scores[name]["f"] for name in _ROUGES}
    return {name: 100.0 * value for name, value in found.items()}


def predict_after(job: Job, plan: Plan, run_batch: BatchRunner) -> Record:
    """Runs `predict_with_generate` on a run's saved model. Returns all of its final metrics."""
    config = job.config
    assert isinstance(config, SftConfig)
    model, chat = config.model, config.chat
    if config.evaluation.do_train:  # the output folder records its base model and template
        model, chat = model.of_another(job.folder.name), TemplateSettings()
    generation_config = GeneratorConfig(
        model=model, chat=chat, generation=config.generation, sampler=SamplerSettings()
    )
    sources = job.sources["train" if plan.rows_to_predict else "eval"]
    inference = BatchInference.build(generation_config, sources, config.run.seed)
    task = GenerationTask(replace(inference, only=plan.rows_to_predict))
    folder, records = RunFolder(job.folder), list(run_batch(task))
    with folder.staging() as draft:
        scores = task.score(records, Location(str(draft)))

    found = {f"predict_{name}": summarise(values)["mean"] for name, values in scores.items()}
    log.info("%s", ", ".join(f"{name} {value:.4g}" for name, value in found.items()))
    results = folder.read_json(RESULTS_FILE) | found
    folder.write_json(PREDICT_FILE, found)
    folder.write_json(RESULTS_FILE, results)
    return results
