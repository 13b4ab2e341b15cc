"""Running the model on the pieces that the scheduler chose."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from raytune_llm.generation import scheduler
from raytune_llm.generation.cuda_graphs import DecodeGraphs, can_use_graphs
from raytune_llm.generation.fused_layers import LeanLayers
from raytune_llm.generation.kv_cache import CachedLayout, KvCache
from raytune_llm.generation.lora import MixedLora
from raytune_llm.generation.protocol import Request, Sample, ServedAdapter
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.attention import PACKED
from raytune_llm.models.decoder import Decoder
from raytune_llm.models.kernels import FEW_ROWS, PrepackedLinear

_STATE_NAMES = ("cache", "cache_params", "past_key_values")  # by architecture and version


class ModelInput(NamedTuple):
    piece: scheduler.Piece
    adapter: ServedAdapter | None
    rows: int  # how many of its last tokens need logits
    prompt_length: int = 0

    @property
    def suits_graph(self) -> bool:
        return self.piece.stop - self.piece.start == self.rows == 1 and not self.adapter


class ModelRunner:
    def __init__(self, network: Network, cuda_graphs: bool = False) -> None:
        self.model = unwrap(network.eval())
        trunk = Decoder(self.model)
        self.is_flat, self._rope = trunk.is_packed, trunk.rope
        self.adapters = MixedLora(self.model)
        self._arguments = inspect.signature(self.model.forward).parameters
        self._states: dict[int, Any] = {}  # the model's own caches, by sequence
        self._cache = KvCache(1)
        self._uses_graphs = cuda_graphs and can_use_graphs(self.model, self.is_flat)
        self.graphs: DecodeGraphs | None = None
        # `generate` would otherwise add the model's own settings to those that it is given.
        self.model.generation_config = transformers.GenerationConfig()
        self.lean = LeanLayers(self.model)
        self._products: dict[str, PrepackedLinear] = {}
        for path, layer in self.model.named_modules():
            if type(layer) is nn.Linear and layer.weight.is_cpu and ".lora_" not in path:
                self._products[path] = PrepackedLinear(layer.weight, layer.bias)
                layer.forward = self._products[path]  # type: ignore[method-assign, assignment]

    def take_changes(self, names: Iterable[str]) -> None:
        """These weights have new values."""
        for joined in self.lean.joined:
            joined.read_adapter()
        if not all(".lora_" in name for name in names):
            for each in (*self._products.values(), *(joined.base for joined in self.lean.joined)):
                each.forget()

    def runs_flat(self, request: Request) -> bool:
        longest = len(request.prompt) + request.max_new_tokens
        return self.is_flat and longest <= self._rope.steady_length

    def allocate(self, tokens: int) -> int:
        """Makes a new cache, by running a token through it. Gives the bytes that each one takes."""
        if not self.is_flat:  # the model keeps its own, of at most this size
            config = self.model.config.get_text_config()
            return 2 * config.num_hidden_layers * config.hidden_size * self.model.dtype.itemsize
        self.graphs = None  # they would go on using the old cache's memory
        self._cache = KvCache(tokens)
        sequence = scheduler.Sequence(-1, [0], "", slots=np.zeros(1, np.int64))
        self.run([ModelInput(scheduler.Piece(sequence, 0, 1), None, 1)])
        if self._uses_graphs:
            self.graphs = DecodeGraphs(self.model, self._cache)
        return self._cache.bytes_per_token

    def keep_only(self, keys: Iterable[int]) -> None:
        """Drops the model's own state for the sequences that have ended or were pushed out."""
        self._states = {key: self._states[key] for key in keys if key in self._states}

    @torch.inference_mode()
    def run(self, works: Sequence[ModelInput]) -> dict[int, Tensor]:
        """The logits that were asked for, by sequence."""
        flat = [work for work in works if work.piece.sequence.is_flat]
        flat.sort(key=lambda work: work.piece.sequence.scope)
        logits = dict(self._flat(flat)) if flat else {}
        if alone := [work for work in works if not work.piece.sequence.is_flat]:
            with self._own_attention():
                logits |= {work.piece.sequence.key: self._alone(work) for work in alone}
        return logits

    @torch.inference_mode()
    def search(self, request: Request) -> Sample:
        """A whole answer by beam search."""
        config = transformers.GenerationConfig(
            max_new_tokens=max(request.max_new_tokens, 1),
            num_beams=request.num_beams,
            length_penalty=request.length_penalty,
            repetition_penalty=request.repetition_penalty,
            eos_token_id=list(request.stop_ids) or None,
            pad_token_id=next(iter(request.stop_ids), 0),
        )
        prompt = self._tensor(request.prompt)
        with self._own_attention(), self.adapters.applied([(request.adapter, None)]):
            row = self.model.generate(prompt, config, attention_mask=torch.ones_like(prompt))
            ids = row[0, prompt.shape[1] :]
            logits, _ = self._forward(range(prompt.shape[1] - 1, row.shape[1] - 1), row[:, :-1])
        log_probs = logits.float().log_softmax(-1).gather(1, ids[:, None].to(logits.device))
        return Sample(ids.tolist(), log_probs[:, 0].tolist())

    def _flat(self, works: list[ModelInput]) -> Iterator[tuple[int, Tensor]]:
        pieces = [work.piece for work in works]
        if self.graphs and all(work.suits_graph for work in works):
            logits = self.graphs.run(pieces, partial(self._eager, works))
        else:
            logits = self._eager(works)
        keys = (piece.sequence.key for piece in pieces)
        return zip(keys, logits.split([work.rows for work in works]), strict=True)

    def _eager(self, works: list[ModelInput]) -> Tensor:
        pieces = [work.piece for work in works]
        lengths = [piece.stop - piece.start for piece in pieces]
        ends = zip(works, accumulate(lengths), strict=True)
        rows = [row for work, end in ends for row in range(end - work.rows, end)]
        ids = self._tensor([id for p in pieces for id in p.sequence.tokens[p.start : p.stop]])
        is_lean = sum(lengths) <= FEW_ROWS and not any(work.adapter for work in works)
        runs = list(zip((work.adapter for work in works), lengths, strict=True))
        with self.lean.used(is_lean), self.adapters.applied(runs):
            logits, _ = self._forward(
                rows,
                ids,
                position_ids=self._tensor([at for p in pieces for at in range(p.start, p.stop)]),
                attention_mask=torch.ones_like(ids, dtype=torch.bool),  # see `Decoder`
                packed_layout=CachedLayout(self._cache, pieces),
            )
        return logits

    def _alone(self, work: ModelInput) -> Tensor:
        _, start, stop = work.piece
        if start in self._rope.switches:
            start = 0  # its earlier keys were made with the other frequencies
        # Under dynamic RoPE a key depends on when it was made. A sequence that was pushed out of
        # the cache makes them as it did the first time.
        at_once = int(min(max(work.prompt_length, self._rope.grows_past, start + 1), stop))
        for first, end in pairwise([start, *range(at_once, stop + 1)]):
            logits = self._extend(work, first, end)
        return logits

    def _extend(self, work: ModelInput, start: int, stop: int) -> Tensor:
        sequence = work.piece.sequence
        name = next((name for name in _STATE_NAMES if name in self._arguments), "past_key_values")
        state = {name: self._states[sequence.key] if start else None, "use_cache": True}
        ids = self._tensor(sequence.tokens[start:stop])
        with self.adapters.applied([(work.adapter, None)]):
            logits, output = self._forward(range(stop - start)[-work.rows :], ids, **state)
        self._states[sequence.key] = next(output[name] for name in _STATE_NAMES if name in output)
        return logits

    def _forward(self, rows: Sequence[int], ids: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """The logits of those rows, and all that the model returned."""
        inputs = {"input_ids": ids, "use_cache": False} | inputs
        wanted = torch.tensor(rows, dtype=torch.long)  # on the CPU, it indexes any device
        if "logits_to_keep" not in self._arguments:
            output = self.model(**inputs)
            return output.logits[0, wanted], output
        output = self.model(**inputs, logits_to_keep=wanted)
        return output.logits[0], output

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor([values], dtype=torch.long, device=self.model.device)

    @contextmanager
    def _own_attention(self) -> Iterator[None]:
        if self.is_flat:
            self.model.set_attn_implementation(self.model.own_attention)
        try:
            yield
        finally:
            if self.is_flat:
                self.model.set_attn_implementation(PACKED)
