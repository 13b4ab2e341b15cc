"""The multiple-choice task: the model's choice is the likeliest of the options' letters.

A question is a request for one token. The sampler's prefix cache computes a subject's shots once.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from statistics import fmean
from typing import Any, NamedTuple

from raytune_llm.config.benchmark import EvalConfig, Language
from raytune_llm.data.chat.load import load_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.turns import TurnEncoder
from raytune_llm.data.groups import Message
from raytune_llm.errors import BadRow, UserError
from raytune_llm.evaluation.benchmark import Benchmark, Subject
from raytune_llm.evaluation.questions import Question
from raytune_llm.evaluation.task import BatchRunner, Scores
from raytune_llm.generation.protocol import Request
from raytune_llm.generation.sampler import LocalSampler, load_sampler
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.source import ModelSource
from raytune_llm.serving.batch import BatchWorker, Record, find_generation_model
from raytune_llm.storage.location import Location

log = logging.getLogger(__name__)

# Published scores use exactly these prompts.
_HEADERS: dict[Language, str] = {
    "en": "The following are multiple choice questions (with answers) about {}.\n\n",
    "zh": "以下是中国关于{}考试的单项选择题，请选出其中的正确答案。\n\n",  # noqa: RUF001
}
_CUES: dict[Language, str] = {"en": "\nAnswer: ", "zh": "\n答案："}  # noqa: RUF001
_PLAIN_TEMPLATES = ("vanilla", "empty", "fewshot")
_AVERAGE = "Average"
_CATEGORIES = ("STEM", "Social Sciences", "Humanities", "Other")
_LOGIT_BIAS = 100.0  # restricts sampling to the letters; the most that vLLM accepts


class Prompt(NamedTuple):
    ids: list[int]
    letters: dict[int, str]  # the options' letters, by token id


@dataclass(frozen=True)
class MultipleChoiceTask:
    """The EvalTask of MMLU, C-Eval, CMMLU, or a user's file of questions."""

    config: EvalConfig
    model: ModelSource
    template: ChatTemplate
    is_plain: bool  # the shots are one plain text, and not turns of a chat
    benchmark: Benchmark

    @classmethod
    def of(cls, config: EvalConfig, benchmark: Benchmark) -> "MultipleChoiceTask":
        model, chat = find_generation_model(config), config.chat
        has_template = model.tokenizer.load().chat_template or model.tokenizer.usual_template
        is_plain = chat.template in _PLAIN_TEMPLATES if chat.template else not has_template
        if is_plain:
            log.info("%s is asked in plain text, with no chat template.", model.name)
            chat = replace(chat, template="vanilla")
        task = cls(config, model, load_template(model.tokenizer, chat), is_plain, benchmark)
        first = benchmark.subjects[0]
        task.prompt(first, first.questions[0], len(first.shots))  # fails now if the template does
        return task

    @property
    def models(self) -> list[ModelSource]:
        return [self.model]

    def items(self) -> Iterator[Any]:
        for number, subject in enumerate(self.benchmark.subjects):
            yield from ((number, index) for index in range(len(subject.questions)))

    def start(self, hardware: Hardware) -> BatchWorker:
        return partial(self._choose, load_sampler(self.model, self.config.sampler, hardware))

    def prompt(self, subject: Subject, question: Question, shots: int) -> Prompt:
        """Tokenises each letter in context, since its token may include the space before it."""
        try:
            sequences = self._encode_options(subject, question, subject.shots[:shots])
        except BadRow as error:
            raise UserError(f"The chat template refuses {subject.id}: {error.detail}.") from None
        ids: Any = commonprefix(sequences)  # noqa: RUF071 (ids, not paths)
        tokens = [each[len(ids)] for each in sequences if len(each) > len(ids)]
        if len(set(tokens)) < len(sequences):
            raise UserError(f"The tokenizer of {self.model.name} cannot tell the letters apart.")
        return Prompt(ids, dict(zip(tokens, question.letters, strict=True)))

    def run(self, run_batch: BatchRunner, folder: Location) -> Scores:
        return self.score(list(run_batch(self)), folder)

    def score(self, records: list[Record], folder: Location) -> Scores:
        self._report_shortened(records)
        found, choices = iter(records), {}
        subjects: Scores = {}
        categories: dict[str, list[Any]] = defaultdict(list)
        for subject in self.benchmark.subjects:
            chosen = [next(found)["choice"] for _ in subject.questions]
            choices[subject.id] = dict(enumerate(chosen))
            pairs = zip(chosen, subject.questions, strict=True)
            subjects[subject.id] = [100.0 * (letter == each.answer) for letter, each in pairs]
            for name in filter(None, (_AVERAGE, subject.info.category)):
                categories[name] += subjects[subject.id]
        (folder / "results.json").write(json.dumps(choices, indent=2).encode())
        if not self.benchmark.has_answers:
            return {}
        names = dict.fromkeys([_AVERAGE, *_CATEGORIES, *categories])
        summary = {name: categories[name] for name in names if name in categories}
        lines = (f"{name:>15}: {fmean(scores):.2f}\n" for name, scores in summary.items())
        (folder / "results.log").write("".join(lines).encode())
        return summary | {
            f"{id} (subject)" if id in summary else id: subjects[id] for id in subjects
        }

    def _encode_options(
        self, subject: Subject, asked: Question, shots: list[Question]
    ) -> list[list[int]]:
        """For each option, the token ids of the prompt followed by its letter."""
        items = [
            _format_question(each) + _CUES[self.benchmark.language] for each in (*shots, asked)
        ]
        items[0] = _HEADERS[self.benchmark.language].format(subject.info.name) + items[0]
        solved = [(item, str(shot.answer)) for item, shot in zip(items, shots, strict=False)]
        if self.is_plain:
            text = "\n\n".join([*map("".join, solved), items[-1]])
            return [self.template.encode(text + each, is_plain=True) for each in asked.letters]
        history: list[Message] = []
        for item, letter in solved:
            history += [{"role": "user", "content": item}, _assistant_turn(letter)]
        history.append({"role": "user", "content": items[-1].strip()})
        encoder = TurnEncoder(self.template, [], {})
        turns = (encoder.turn(history, _assistant_turn(letter)) for letter in asked.letters)
        return [turn.prompt + turn.answer for turn in turns]

    def _choose(self, sampler: LocalSampler, items: list[Any]) -> list[Record]:
        limit = sampler.limit - 1
        limit = min(limit, self.config.benchmark.cutoff_len or limit)
        fitted = [
            self._fit_to_limit(self.benchmark.subjects[number], index, limit)
            for number, index in items
        ]
        requests = [
            Request(ids, 1, temperature=0, logit_bias=dict.fromkeys(letters, _LOGIT_BIAS))
            for (ids, letters), _ in fitted
        ]
        for (prompt, record), sample in zip(fitted, sampler.sample(requests), strict=True):
            if sample.ids[0] not in prompt.letters:
                raise UserError(f"{self.model.name} gives none of the letters any chance.")
            record["choice"] = prompt.letters[sample.ids[0]]
            record["computed"] = len(prompt.ids) - sample.cached_tokens
        return [record for _, record in fitted]

    def _fit_to_limit(self, subject: Subject, index: int, limit: int) -> tuple[Prompt, Record]:
        """A prompt that is too long drops its last shots first, and then is left-truncated."""
        for shots in range(len(subject.shots), -1, -1):
            prompt = self.prompt(subject, subject.questions[index], shots)
            if len(prompt.ids) <= limit:
                break
        record = {"lost_shots": shots < len(subject.shots), "is_truncated": len(prompt.ids) > limit}
        return prompt._replace(ids=prompt.ids[-limit:]), record

    def _report_shortened(self, records: list[Record]) -> None:
        for key, loss in {"lost_shots": "shots", "is_truncated": "their own start"}.items():
            if count := sum(record[key] for record in records):
                log.warning(
                    "%d of %d questions were too long, and lost %s.", count, len(records), loss
                )


def _format_question(question: Question) -> str:
    options = zip(question.letters, question.options, strict=True)
    return question.text + "".join(f"\n{letter}. {option}" for letter, option in options)


def _assistant_turn(letter: str) -> Message:
    return {"role": "assistant", "content": letter}
