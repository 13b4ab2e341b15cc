"""PPO's feed: from prompts to rollouts with advantages.

    weights -> policy -> answers -+-> reward    -+-> advantages -> updates
                                  +-> reference -+
                                  +-> trainer   -+   (values, and the "old" log-probs)

The old log-probs are the trainer's own, so the first ratio is exactly 1. How far the sampler's
differ from them is logged as `sampler_gap`.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from raytune_llm.config.stages import PpoConfig
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.groups import Completion, Example, Group
from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import Request, Sample, Sampler
from raytune_llm.models.inference import Reading
from raytune_llm.models.model import of_network
from raytune_llm.models.reference import Reference
from raytune_llm.objectives.ppo import Rollout, ppo_columns
from raytune_llm.rewards.scorer import Chat, Score, Scorer
from raytune_llm.training.feeds import Step, groups_of
from raytune_llm.training.learner import Learner, Metrics


@dataclass(frozen=True)
class PpoFeed:
    config: PpoConfig
    template: ChatTemplate
    learner: Learner
    policy: Sampler
    reward: Scorer
    reference: Reference

    def __call__(self, examples: list[Example], step: int) -> Step:
        random = np.random.default_rng([self.config.run.seed, step])
        prompts = [group.prompt for group in groups_of(examples)]
        samples = self._sample(prompts, random.integers(2**63, size=len(prompts)).tolist())
        groups = [
            Group(prompt, [Completion.trained(sample.ids)])
            for prompt, sample in zip(prompts, samples, strict=True)
        ]
        scores, rollouts = self._judge(examples, samples, groups)

        groups = [
            Group(group.prompt, [replace(group.completions[0], columns=columns)])
            for group, columns in zip(groups, ppo_columns(rollouts, self.config.ppo), strict=True)
        ]
        updates = [
            [groups[index] for index in indices]
            for _ in range(self.config.ppo.ppo_epochs)
            for indices in np.array_split(
                random.permutation(len(groups)), min(self.config.ppo.ppo_buffer_size, len(groups))
            )
        ]
        tokens = sum(group.size for group in groups)
        return Step(updates, tokens, self._metrics(samples, scores, rollouts))

    def _sample(self, prompts: list[list[int]], seeds: list[int]) -> list[Sample]:
        world, policy, settings = self.learner.world, self.policy, self.config.rollout
        weights = of_network(self.learner.collect(dtype=self.learner.hardware.dtype))
        version: int = world.broadcast(policy.publish(weights) if world.is_first else None)
        requests = [
            Request(
                prompt,
                settings.max_completion_length,
                settings.temperature,
                settings.top_p,
                settings.top_k,
                seed,
                stop_ids=self.template.stop_ids,
            )
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        return world.unshare(policy.sample(world.share(requests), version))

    def _judge(
        self, examples: list[Example], samples: list[Sample], groups: list[Group]
    ) -> tuple[list[Score], list[Rollout]]:
        world = self.learner.world
        answers = [{"role": "assistant", "content": self.template.decode(s.ids)} for s in samples]
        chats = [
            Chat([*example.messages, answer], example.tools)
            for example, answer in zip(examples, answers, strict=True)
        ]
        with ThreadPoolExecutor(2) as pool:
            rewarding = pool.submit(self.reward.score, world.share(chats))
            referring = pool.submit(self.reference.read, world.share(groups))
            if not self.learner.hardware.is_gpu:
                referring.result()  # they would only take each other's cores
            own = self.learner.read(groups)
        scores, reference = world.unshare(rewarding.result()), world.unshare(referring.result())

        for answer, score in zip(answers, scores, strict=True):
            if not math.isfinite(score.value):
                raise UserError(
                    f"The reward model gave {score.value} for {answer['content']!r:.200}. "
                    "Check its weights, or set `torch_dtype: float32`."
                )
        return scores, list(map(self._rollout, samples, scores, own, reference))

    def _rollout(
        self, sample: Sample, score: Score, own: list[Reading], reference: list[Reading]
    ) -> Rollout:
        return Rollout(
            log_probs=np.array(own[0].log_probs),
            reference_log_probs=np.array(reference[0].log_probs),
            values=np.array(own[0].values),
            score=score.value - (0 if sample.stopped else self.config.ppo.missing_eos_penalty),
        )

    def _metrics(
        self, samples: list[Sample], scores: list[Score], rollouts: list[Rollout]
    ) -> Metrics:
        kl = np.mean([(r.log_probs - r.reference_log_probs).sum() for r in rollouts])
        score = np.mean([rollout.score for rollout in rollouts])
        gaps = [r.log_probs - s.log_probs for r, s in zip(rollouts, samples, strict=True)]
        metrics = {
            "reward": np.mean([score.value for score in scores]),
            "kl": kl,
            "objective/entropy": np.mean([-rollout.log_probs.sum() for rollout in rollouts]),
            "objective/scores": score,
            "objective/non_score_reward": -self.config.ppo.kl_coef * kl,
            "objective/rlhf_reward": score - self.config.ppo.kl_coef * kl,
            "completions/mean_length": np.mean([len(sample.ids) for sample in samples]),
            "val/num_eos_tokens": sum(sample.stopped for sample in samples),
            "reward_truncated": sum(score.truncated for score in scores),
            "sampler_gap": np.abs(np.concatenate(gaps)).mean(),
        }
        return {name: float(value) for name, value in metrics.items()}
