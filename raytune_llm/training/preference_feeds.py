"""The feeds of the preference stages: they add the reference's log-probs, and what couples rows."""

import torch

from raytune_llm.data.groups import Completion, Example, Group
from raytune_llm.losses.pairs import rivals
from raytune_llm.losses.preference import PreferenceObjective
from raytune_llm.losses.terms import answer_sums
from raytune_llm.training.feeds import Feed, Step, groups_of, one_update
from raytune_llm.training.learner import Learner
from raytune_llm.training.reference import Read, Remembered, log_probs_of


class DpoFeed(Feed):
    def __init__(self, objective: PreferenceObjective, learner: Learner, reference: Read) -> None:
        self._objective = objective
        self._learner = learner
        self._reference = Remembered(reference, objective.totals)

    def __call__(self, examples: list[Example], step: int) -> Step:
        groups = groups_of(examples)
        totals = self._reference(groups)
        groups = [g.with_columns(reference=each) for g, each in zip(groups, totals, strict=True)]
        if self._objective.sorts:
            now = log_probs_of(self._learner.forward(groups))
            pairs = self._objective.pairs(now, torch.tensor(totals, dtype=torch.float64))
            ranked = rivals(pairs).tolist()
            groups = [g.with_columns(rivals=each) for g, each in zip(groups, ranked, strict=True)]
        return one_update(groups)


class KtoFeed(Feed):
    def __init__(self, has_baseline: bool, limit: int, learner: Learner, reference: Read) -> None:
        self._has_baseline = has_baseline
        self._limit = limit
        self._learner = learner
        self._reference = Remembered(reference, answer_sums)

    def __call__(self, examples: list[Example], step: int) -> Step:
        groups = groups_of(examples)
        baseline = self._baseline(groups) if self._has_baseline and len(groups) > 1 else 0.0
        totals = zip(groups, self._reference(groups), strict=True)
        return one_update([g.with_columns(reference=each, baseline=baseline) for g, each in totals])

    def _baseline(self, groups: list[Group]) -> float:
        """The mean log-ratio of each prompt with the answer of the row before it."""
        crossed = []
        for number, group in enumerate(groups):
            answer, room = groups[number - 1].completions[0], self._limit - len(group.prompt)
            crossed.append(
                Group(group.prompt, [Completion(answer.ids[:room], answer.weights[:room])])
            )
        own, reference = (
            answer_sums(log_probs_of(read(crossed)))
            for read in (self._learner.forward, self._reference.read)
        )
        return max(float((own - reference).mean()), 0.0)
