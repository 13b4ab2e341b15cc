"""The in-process sampler: batches with a KV cache, through transformers' `generate`."""

from collections.abc import Sequence

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raytune_llm.generation.choice import TokenChooser
from raytune_llm.generation.protocol import AS_LOADED, Request, Sample
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.model import Weights

_MAX_BATCH = {"cpu": 64, "cuda": 256}


class LocalSampler:
    def __init__(self, network: Network, stop_ids: Sequence[int], positions: int | None) -> None:
        self._network = network.eval()
        self._model = unwrap(network)
        # `generate` would otherwise apply the model's own penalties before we see the logits.
        self._model.generation_config = transformers.GenerationConfig()
        # Given a slice of the prompts' states, torch would copy a frozen head once for each row.
        self._model.get_output_embeddings().register_forward_pre_hook(
            lambda layer, inputs: inputs[0].clone(memory_format=torch.contiguous_format)
        )
        self._stop_ids = list(stop_ids)
        self._positions = positions
        self.version = AS_LOADED

    @torch.no_grad()
    def publish(self, weights: Weights, version: int | None = None) -> int:
        parameters = dict(self._network.named_parameters())
        for name, weight in weights.items():
            parameters[name].copy_(weight)
        self.version = self.version + 1 if version is None else version
        return self.version

    def sample(self, requests: Sequence[Request], version: int = AS_LOADED) -> list[Sample]:
        if version != self.version:
            raise RuntimeError(f"Asked for weights {version}, and holding {self.version}.")
        samples: dict[int, Sample] = {}
        for indices in self._batches(requests):
            samples.update(
                zip(indices, self._generate([requests[i] for i in indices]), strict=True)
            )
        return [samples[index] for index in range(len(requests))]

    def _batches(self, requests: Sequence[Request]) -> list[list[int]]:
        """Like lengths together. A row runs as long as its batch, which must fit the positions."""
        batches: list[list[int]] = []
        for index in sorted(range(len(requests)), key=lambda i: len(requests[i].prompt)):
            if batches and self._fits([requests[i] for i in (*batches[-1], index)]):
                batches[-1].append(index)
            else:
                batches.append([index])
        return batches

    def _fits(self, batch: list[Request]) -> bool:
        length = len(batch[-1].prompt) + max(request.max_new_tokens for request in batch)
        within_positions = self._positions is None or length <= self._positions
        return within_positions and len(batch) <= _MAX_BATCH[self._model.device.type]

    @torch.inference_mode()
    def _generate(self, requests: list[Request]) -> list[Sample]:
        device = self._model.device
        prompts = [torch.tensor(request.prompt) for request in requests]
        padded = pad_sequence(prompts, True, padding_value=-1, padding_side="left").to(device)
        last_column = padded.shape[1] + torch.tensor([r.max_new_tokens for r in requests]).to(
            device
        )
        choose = TokenChooser(requests, device)
        chosen: list[tuple[Tensor, Tensor]] = []

        def force_our_choice(ids: Tensor, logits: Tensor) -> Tensor:
            chosen.append(choose(logits))
            return torch.zeros_like(logits).scatter_(1, chosen[-1][0][:, None], 1.0)

        self._model.generate(
            input_ids=padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            generation_config=transformers.GenerationConfig(
                max_new_tokens=max(request.max_new_tokens for request in requests),
                eos_token_id=self._stop_ids,
                pad_token_id=self._stop_ids[0],
                use_cache=True,
            ),
            logits_processor=[force_our_choice],
            stopping_criteria=[lambda ids, scores, **_: ids.shape[1] >= last_column],
        )
        tokens, log_probs = (torch.stack(steps, 1).tolist() for steps in zip(*chosen, strict=True))
        return list(map(self._cut, requests, tokens, log_probs))

    def _cut(self, request: Request, ids: list[int], log_probs: list[float]) -> Sample:
        ids = ids[: request.max_new_tokens]
        end = next((at + 1 for at, id in enumerate(ids) if id in self._stop_ids), len(ids))
        return Sample(ids[:end], log_probs[:end], stopped=ids[end - 1] in self._stop_ids)
