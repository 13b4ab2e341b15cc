"""The forward pass over the chunks that the scheduler chose.

Where the model allows it, all chunks are packed into one row that attends to our KV cache, and
whose recurrent layers use our state pool. Otherwise `SerialRunner` takes one sequence at a time.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from raytune_llm.data.images.tokens import ImageToken
from raytune_llm.errors import UserError, first_line
from raytune_llm.generation import scheduler
from raytune_llm.generation.cuda_graphs import DecodeGraphs, can_use_graphs
from raytune_llm.generation.fused_layers import FusedLayers
from raytune_llm.generation.kv_cache import CachedLayout, KvCache
from raytune_llm.generation.lora import MultiLora
from raytune_llm.generation.protocol import Request, Sample, ServedAdapter
from raytune_llm.generation.serial_runner import SerialRunner, agree
from raytune_llm.generation.state_manager import StateUpdate
from raytune_llm.generation.state_pool import PooledLayout, StatePool, only_decodes
from raytune_llm.generation.text_model import TextModel
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.attention import own_attention
from raytune_llm.models.decoder import Decoder
from raytune_llm.models.image_inputs import ImageInputs, Stretch, read_images
from raytune_llm.models.kernels import FEW_ROWS, PrepackedLinear
from raytune_llm.models.packing import Packing, use_packing
from raytune_llm.models.spread import bytes_by_device
from raytune_llm.models.vision import require_tower

log = logging.getLogger(__name__)

_PROBE_LENGTH = 8


class ModelInput(NamedTuple):
    chunk: scheduler.Chunk
    adapter: ServedAdapter | None
    rows: int  # how many of its last tokens need logits
    prompt_length: int = 0

    @property
    def can_use_graph(self) -> bool:
        is_decode = self.chunk.stop - self.chunk.start == self.rows == 1
        return is_decode and not (self.adapter or self.chunk.has_images)


class ModelRunner:
    def __init__(self, network: Network, cuda_graphs: bool | None = False) -> None:
        """With `cuda_graphs` None, graphs are used where they can be."""
        self.model = unwrap(network.eval())
        self._decoder = decoder = Decoder(self.model)
        self.is_packed, self._rope = decoder.is_packed, decoder.rope
        self.carries_states = decoder.carries_states
        self._tower, self._embeddings = decoder.tower, self.model.get_input_embeddings()
        if self._tower:
            self._tower.freeze()
        self.splits_images = not (self._tower and self._tower.two_way)
        with own_attention(self.model):
            self._text = TextModel(self.model)
        self.adapters = MultiLora(self.model)
        self.serial = SerialRunner(self.model, self._text, self._rope)
        self._cache, self._pool = KvCache(_PROBE_LENGTH), StatePool(1)
        self.graphs: DecodeGraphs | None = None
        # `generate` would otherwise add the model's own settings to those that it is given.
        self.model.generation_config = transformers.GenerationConfig()
        self.fused = FusedLayers(self.model)
        self._prepacked: dict[str, PrepackedLinear] = {}
        for path, layer in self.model.named_modules():
            is_loaded = type(layer) is nn.Linear and layer.weight is not None  # a tower's is not
            if is_loaded and layer.weight.is_cpu and ".lora_" not in path:
                self._prepacked[path] = PrepackedLinear(layer.weight, layer.bias)
                layer.forward = self._prepacked[path]

        obstacle = self._try_batching() if self.is_packed else None
        if obstacle:
            name = self.model.config.model_type
            log.warning("%s samples one sequence at a time, which is slower: %s.", name, obstacle)
        self.is_batched = self.is_packed and not obstacle
        if not self.is_batched:
            with own_attention(self.model):
                self.serial.check_cache()
        # What the probe has shown: the cost of a slot in each cache, and where those lie.
        self.bytes_per_token = (self._cache if self.is_batched else self.serial).bytes_per_token
        self.bytes_per_state = self._pool.bytes_per_state if self.is_batched else 0
        self.cache_parts = self._cache_parts()
        self._graphs_are_asked = bool(cuda_graphs)
        self._uses_graphs = cuda_graphs is not False and can_use_graphs(
            self.model, self.is_batched, self._graphs_are_asked
        )

    def refresh_weights(self, names: list[str]) -> None:
        """Rebuilds what was derived from the weights, after those in `names` have changed."""
        if self._tower:
            self._tower.notice_changes(names)
        for merged in self.fused.merged:
            merged.refresh_lora()
        if not all(".lora_" in name for name in names):
            for each in (*self._prepacked.values(), *(merged.base for merged in self.fused.merged)):
                each.forget()

    def can_pack(self, request: Request) -> bool:
        """Not if the sequence could grow to a length at which RoPE's frequencies change."""
        longest = len(request.prompt) + request.max_new_tokens
        return self.is_batched and longest <= self._rope.steady_length

    def require_images(self, request: Request) -> None:
        """Raises unless the request, which has images, can be served."""
        require_tower(self._tower)
        if request.num_beams > 1:
            raise UserError("Beam search does not take images. Set `num_beams` to 1.")
        if not self.can_pack(request):
            raise UserError(
                "This model would sample the request with its own cache, which takes no images."
            )

    def prepare_image(self, token: ImageToken) -> None:
        if self._tower:
            self._tower.prepare(token)

    def allocate(self, tokens: int, states: int = 0) -> None:
        """Allocates a new KV cache and state pool, by running one token through them."""
        if self.is_batched:
            self._use_caches(tokens, states)
            self._probe([1])
        if self._uses_graphs and not self.graphs:
            self.graphs = DecodeGraphs(
                self._packed_logits, self.model, self._cache, self._pool, self._graphs_are_asked
            )

    def release(self) -> None:
        """Frees the caches, and the graphs that hold their addresses, until the next `allocate`."""
        self._use_caches(0, 0)
        self.serial.keep_only(())

    def _use_caches(self, tokens: int, states: int) -> None:
        """They take their memory in their first forward pass."""
        self._cache, self._pool = KvCache(tokens), StatePool(states)
        if self.graphs:
            self.graphs.move_to(self._cache, self._pool)

    @torch.inference_mode()
    def run(self, batch: Sequence[ModelInput]) -> dict[int, Tensor]:
        """By sequence key, the logits of its last `rows` tokens."""
        packed = [item for item in batch if item.chunk.sequence.is_packed]
        packed.sort(key=lambda item: item.chunk.sequence.scope)
        if self._decoder.mixers and only_decodes([item.chunk for item in packed]):
            packed.sort(key=lambda item: (item.chunk.sequence.scope, item.chunk.sequence.state))
        logits = dict(self._run_packed(packed)) if packed else {}
        if unpacked := [item for item in batch if not item.chunk.sequence.is_packed]:
            with own_attention(self.model):
                logits |= {item.chunk.sequence.key: self._run_alone(item) for item in unpacked}
        return logits

    @torch.inference_mode()
    def beam_search(self, request: Request) -> Sample:
        """A whole completion, by transformers' `generate`."""
        config = transformers.GenerationConfig(
            max_new_tokens=max(request.max_new_tokens, 1),
            num_beams=request.num_beams,
            length_penalty=request.length_penalty,
            repetition_penalty=request.repetition_penalty,
            eos_token_id=list(request.stop_ids) or None,
            pad_token_id=next(iter(request.stop_ids), 0),
            use_cache=self.serial.can_reorder_cache,
        )
        prompt = self._tensor(request.prompt)
        with own_attention(self.model), self.adapters.applied([(request.adapter, None)]):
            row = self.model.generate(
                prompt, generation_config=config, attention_mask=torch.ones_like(prompt)
            )
            ids = row[0, prompt.shape[1] :]
            logits = self._text(row[:, :-1], torch.arange(prompt.shape[1] - 1, row.shape[1] - 1))
        log_probs = logits.float().log_softmax(-1).gather(1, ids[:, None].to(logits.device))
        return Sample(ids.tolist(), log_probs[:, 0].tolist())

    def _run_packed(self, batch: list[ModelInput]) -> Iterator[tuple[int, Tensor]]:
        chunks = [item.chunk for item in batch]
        if self._tower and self._tower.has_mrope:
            for chunk in chunks:
                earlier = (i.token for i in chunk.sequence.images if i.stop <= chunk.start)
                shifts = (self._tower.advance(token) - len(token.ids) for token in earlier)
                chunk.sequence.position_shift = sum(shifts)
        if self.graphs and all(item.can_use_graph for item in batch) and only_decodes(chunks):
            logits = self.graphs.run(chunks, partial(self._run_eager, batch))
        else:
            logits = self._run_eager(batch)
        keys = (chunk.sequence.key for chunk in chunks)
        return zip(keys, logits.split([item.rows for item in batch]), strict=True)

    def _run_eager(self, batch: list[ModelInput]) -> Tensor:
        chunks = [item.chunk for item in batch]
        lengths = [chunk.stop - chunk.start for chunk in chunks]
        ends = zip(batch, accumulate(lengths), strict=True)
        rows = [row for item, end in ends for row in range(end - item.rows, end)]
        ids = self._tensor([id for c in chunks for id in c.ids])
        is_fused = sum(lengths) <= FEW_ROWS and not any(item.adapter for item in batch)
        runs = list(zip((item.adapter for item in batch), lengths, strict=True))
        positions = self._tensor([at for c in chunks for at in c.positions])
        images = self._images_of(chunks)
        attention = CachedLayout(self._cache, chunks, images.two_way(lengths) if images else None)
        mixing = None
        if self._decoder.mixers:
            fused = self.fused.mixers if is_fused else {}
            mixing = PooledLayout(self._pool, chunks, self.adapters, fused)
        wanted = torch.tensor(rows, dtype=torch.long)  # on the CPU, it indexes any device
        with self.fused.enabled(is_fused), self.adapters.applied(runs):
            return self._packed_logits(ids, positions, attention, mixing, wanted, images)

    def _images_of(self, chunks: Sequence[scheduler.Chunk]) -> ImageInputs | None:
        if not any(chunk.has_images for chunk in chunks):
            return None
        stretches = [Stretch(chunk.ids, chunk.start, chunk.sequence.images) for chunk in chunks]
        return read_images(self._tower, stretches)

    def _packed_logits(
        self,
        ids: Tensor,
        positions: Tensor,
        attention: CachedLayout,
        mixing: PooledLayout | None,
        rows: Tensor | None = None,
        images: ImageInputs | None = None,
    ) -> Tensor:
        inputs: dict[str, Any] = {"input_ids": ids, "position_ids": positions}
        inputs["attention_mask"] = self._decoder.unmasked(ids)
        with use_packing(Packing(positions, attention, mixing)), ExitStack() as hooks:
            if images:
                in_a_row = images.at(np.arange(ids.shape[1])[None])
                inputs |= hooks.enter_context(in_a_row.applied(self._embeddings, ids.device))
            return self._text(inputs.pop("input_ids"), rows, **inputs)

    @torch.inference_mode()
    def _probe(self, stops: Sequence[int]) -> Tensor:
        """The logits of a short sequence whose chunks end at `stops`. It takes the first slots."""
        slots, logits = np.arange(stops[-1]), []
        sequence = scheduler.Sequence(-1, (slots + 3).tolist(), "", slots=slots)
        for start, stop in pairwise([0, *stops]):
            update = StateUpdate(start, stop, 0 if start else None, 0)
            chunk = scheduler.Chunk(sequence, start, stop, (update,))
            logits.append(self._run_eager([ModelInput(chunk, None, stop - start)]))
        return torch.cat(logits)

    def _try_batching(self) -> str | None:
        """Why a packed model cannot use our caches, if so. A hybrid must decode as it prefills."""
        if self._text.is_untried:
            return "its multimodal class does more to the logits than a scale and a soft cap"
        try:
            if not self._decoder.mixers:
                self._probe([1])
                return None
            found = self._probe(range(1, _PROBE_LENGTH + 1))
            expected = self._probe([_PROBE_LENGTH])
        except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as failure:
            return f"it does not run on the sampler's caches ({first_line(failure)})"
        is_same = agree(found[1:], expected[1:], self.model) and all(self._pool.mixers.values())
        return None if is_same else "the state pool changes its outputs"

    def _cache_parts(self) -> dict[torch.device, float]:
        """The most that each device holds of a cache. A model's own follows its weights."""
        kinds = [self._cache.tables, self._pool.tables]
        parts: dict[torch.device, float] = {}
        for tensors in kinds if self.is_batched else [list(self.model.parameters())]:
            sizes = bytes_by_device(tensors)
            for device, size in sizes.items():
                parts[device] = max(parts.get(device, 0), size / sum(sizes.values()))
        return parts

    def _run_alone(self, item: ModelInput) -> Tensor:
        with self.adapters.applied([(item.adapter, None)]):
            return self.serial.run(item.chunk, item.rows, item.prompt_length)

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor([values], dtype=torch.long, device=self.model.device)
