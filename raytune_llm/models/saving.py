"""Writing a network in the form that plain transformers and PEFT load."""

import copy
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from raytune_llm.data.chat.load import save_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.images.processor_files import files_to_save
from raytune_llm.models.adapter_keys import rename_for_peft
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.hardware import fp32_weights
from raytune_llm.models.lineage import ADAPTER_CONFIG, Adapter, withhold_config
from raytune_llm.models.model import Weights
from raytune_llm.models.origin import MERGED_ADAPTERS, ORIGIN_FILE, Origin
from raytune_llm.models.shards import ModelShards
from raytune_llm.models.source import ModelSource
from raytune_llm.models.unused import with_unused

_SWITCHES = ("do_sample", "num_beams", "return_dict_in_generate")  # other flags depend on these


@dataclass(frozen=True)
class Saver:
    """Writes a model folder: weights or adapter, tokenizer, processor and `origin.json`."""

    network: Network
    source: ModelSource
    template: ChatTemplate
    stage: str | None
    merged: Sequence[Adapter] = ()  # adapters merged into the base, under the network's own
    saves_template: bool = True  # if not, the model keeps the one that it has, or none
    _processor_files: dict[str, bytes] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        # Read now: a base that is another run's checkpoint may be gone by the first save.
        if unwrap(self.network).config.sub_configs:
            processor = self.source.tokenizer.processor
            settings = processor.settings if processor else ""
            self._processor_files.update(files_to_save(self.source.base, settings))

    def frozen_weights(self) -> dict[str, torch.Tensor]:
        """The frozen parameters that `save` needs beside the trained ones."""
        return {
            name: weight
            for name, weight in self.network.named_parameters()
            if not weight.requires_grad and (".default" in name or not self.is_adapter)
        }

    def buffers(self) -> dict[str, torch.Tensor]:
        """Those that are saved."""
        state = self.network.state_dict()
        every = self.network.named_buffers(remove_duplicate=False)
        return {name: state[name] for name, _ in every if name in state}

    def save(self, weights: Weights, folder: Path, **options: Any) -> None:
        """`weights` are whole and, if trained, in fp32. The network's own may be neither."""
        self._save_companions(folder)
        if self.is_adapter:
            self._save_adapter(self.buffers() | _with_aliases(self.network, weights), folder)
        else:
            state = with_unused(self.network, self.buffers() | self._as_computed(weights))
            self._save_model(state, folder, **options)
        for file in folder.glob("*.safetensors"):  # safetensors writes them with mode 600
            shutil.copymode(folder / ORIGIN_FILE, file)

    def save_without_weights(self, folder: Path) -> None:
        """The rest of a whole model whose weights `shards` writes. Call this one first."""
        self._save_companions(folder)
        self._save_model({}, folder)

    def shards(self, shapes: Mapping[str, torch.Size]) -> ModelShards:
        """The files of a whole model whose parameters have these shapes when they are whole."""
        weights = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        buffers = {name: each.to("meta") for name, each in self.buffers().items()}
        return ModelShards(self.network, buffers | self._as_computed(weights))

    def _as_computed(self, weights: Weights) -> dict[str, torch.Tensor]:
        kept, dtype = fp32_weights(self.network), self.network.dtype
        return {name: w if name in kept else w.to(dtype) for name, w in weights.items()}

    def _save_model(self, state: Weights, folder: Path, **options: Any) -> None:
        model = self.network
        _set_dtype(model.config, model.dtype)
        model.save_pretrained(folder, state_dict=state, save_original_format=False, **options)
        Origin(self.stage).write(folder)

    def _save_companions(self, folder: Path) -> None:
        """Write the tokenizer and the processor, and settle the configs' special tokens."""
        model, pad_id = unwrap(self.network), None
        if not model.can_generate():
            pad_id = model.config.get_text_config().pad_token_id = self._classifier_pad_id()
        elif self.saves_template:
            model.generation_config.eos_token_id = list(self.template.stop_ids)
        if model.can_generate():
            model.generation_config = _without_unused_flags(model.generation_config)
        save_template(
            self.template if self.saves_template else None, self.source.tokenizer, folder, pad_id
        )

        for name, content in self._processor_files.items():
            (folder / name).write_bytes(content)

    @property
    def is_adapter(self) -> bool:
        return isinstance(self.network, peft.PeftModel)

    def _save_adapter(self, state: Weights, folder: Path) -> None:
        self.network.save_pretrained(folder, state_dict=dict(state), save_embedding_layers=False)
        if self.network.peft_type == "LORA":
            rename_for_peft(unwrap(self.network), folder / peft.utils.SAFETENSORS_WEIGHTS_NAME)
        if (model := unwrap(self.network)).can_generate():
            model.generation_config.save_pretrained(folder)
        for number, adapter in enumerate(self.merged):
            _copy(adapter, folder / MERGED_ADAPTERS / str(number))
        if self.source.changes_base(self.merged):
            withhold_config(folder)
        dtype = str(model.dtype).removeprefix("torch.")
        self.source.as_origin(self.stage, len(self.merged), dtype).write(folder)

    def _classifier_pad_id(self) -> int | None:
        """A pad id that ends no conversation, since transformers scores the last non-pad token."""
        tokenizer = self.source.tokenizer.load()
        candidates = [tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.all_special_ids]
        return next((id for id in candidates if id not in (None, *self.template.stop_ids)), None)


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """Saving updates only the outermost config. The others keep the dtype that was loaded."""
    config.dtype = config.get_text_config().dtype = dtype
    for name in config.sub_configs:
        if isinstance(nested := getattr(config, name, None), transformers.PreTrainedConfig):
            _set_dtype(nested, dtype)


def _with_aliases(network: Network, weights: Weights) -> dict[str, torch.Tensor]:
    """A tied weight has several names, and PEFT looks for it under each."""
    first = {id(weight): name for name, weight in network.named_parameters()}
    every = network.named_parameters(remove_duplicate=False)
    return {name: weights[first[id(w)]] for name, w in every if first[id(w)] in weights}


def _without_unused_flags(given: Any) -> Any:
    """transformers loads a temperature without `do_sample`, and then refuses to save it."""
    kept, flags = transformers.GenerationConfig(), given.to_diff_dict()
    for name in sorted(flags, key=lambda name: name not in _SWITCHES):
        setattr(trial := copy.copy(kept), name, getattr(given, name))
        with suppress(ValueError):
            trial.validate(strict=True)
            kept = trial
    return kept


def _copy(adapter: Adapter, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in filter(None, [adapter.repo.file(ADAPTER_CONFIG), adapter.weights_file]):
        shutil.copyfile(file, folder / file.name)
