"""Stand-ins for what an online stage calls."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

from raytune_llm.generation.protocol import Sample
from raytune_llm.rewards.scorer import Score
from raytune_llm.training.learner import Learner
from tests.support import tiny


def with_services(**services):
    return lambda context: replace(context, services=replace(context.services, **services))


def scorer(function):
    return SimpleNamespace(
        score=lambda chats: [[Score(function(c.messages[-1]["content"]), False)] for c in chats]
    )


class Scripted:
    """A policy whose completions depend only on the request, and never on the weights."""

    is_shared = False

    def __init__(self, write=None):
        self.write = write or self._anything
        self.asked = []

    def publish(self, buckets):
        return len(list(buckets))

    def sample(self, requests, version):
        completions = [self.write(request)[: request.max_new_tokens] for request in requests]
        self.asked += zip((request.prompt for request in requests), completions, strict=True)
        return [
            Sample(ids, [-5.0] * len(ids), finish="stop" if ids[-1] == tiny.END else "length")
            for ids in completions
        ]

    def sleep(self):
        return False

    def _anything(self, request):
        rng = random.Random(request.seed)
        return [*(rng.randrange(69, 95) for _ in range(rng.randint(1, 15))), tiny.END]


def own_code(folder, source):
    (folder / "mine.py").write_text(source)
    return f"{folder / 'mine.py'}"


def read_completions(folder):
    return [json.loads(line) for line in (folder / "completions.jsonl").read_text().splitlines()]


def column(folder, key):
    return [record[key] for record in tiny.read_log(folder) if key in record]


def trained_groups(monkeypatch):
    """A list that gets every group that the learner trains on."""
    trained, update = [], Learner.forward_backward

    def recording(learner, groups, loss, **keys):
        trained.extend(groups)
        return update(learner, groups, loss, **keys)

    monkeypatch.setattr(Learner, "forward_backward", recording)
    return trained
