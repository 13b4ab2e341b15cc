"""Which transformers class a checkpoint loads as: its own, or a classifier on its decoder."""

import inspect
from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.models.auto import modeling_auto

from raytune_llm.errors import UserError
from raytune_llm.models.families import REFUSED
from raytune_llm.models.parts import decoder_of, decoder_path, is_composite

# The auto classes of models that write text, each with its class names by model type.
_LANGUAGE_MODELS = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForMultimodalLM": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
}
_CLASSIFIERS = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def loader_of(config: Any, is_classifier: bool) -> Any:
    """A class whose `from_pretrained` and `from_config` give the model for this config."""
    auto = _auto_class(config)
    name = None if _is_remote(config) else _LANGUAGE_MODELS[auto].get(config.model_type)
    if is_classifier and (not name or type(config) in _CLASSIFIERS):
        return transformers.AutoModelForSequenceClassification
    if name and (obstacle := _obstacle(getattr(transformers, name), config, auto)):
        raise UserError(
            f"{config.name_or_path} is a {name}, which {obstacle}. Use a model that continues text "
            "with a decoder alone."
        )
    if name and is_classifier:
        return _classifier_like(getattr(transformers, name))
    return getattr(transformers, auto)


def expose_head(model: Any) -> None:
    """Some multimodal classes do not hand on the output layer of the language model inside."""
    if model.can_generate() and model.get_output_embeddings() is None:
        inner = model.get_submodule(decoder_path(model).rpartition(".")[0])
        if inner is not model and isinstance(inner, transformers.PreTrainedModel):
            model.get_output_embeddings = inner.get_output_embeddings
            model.set_output_embeddings = inner.set_output_embeddings


def _obstacle(kind: Any, config: Any, auto: str) -> str | None:
    """Why a class is no language model of the kind that is trained here. It completes "which"."""
    if config.model_type in REFUSED:
        return REFUSED[config.model_type]
    # The causal class of an encoder-decoder family is its decoder alone.
    if config.is_encoder_decoder and auto != "AutoModelForCausalLM":
        return "is an encoder-decoder"
    if not hasattr(kind, "prepare_inputs_for_generation"):
        return "does not write text a token at a time"
    needed = [
        each.name
        for each in inspect.signature(kind.forward).parameters.values()
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    others = [name for name in needed if name not in ("self", "input_ids")]
    return f"does not run without `{others[0]}`" if others else None


def _is_remote(config: Any) -> bool:
    """Whether its code came with the checkpoint. Many still list code that transformers has."""
    return not type(config).__module__.startswith("transformers.")


def _auto_class(config: Any) -> str:
    """The one that gives the class which the checkpoint was saved from."""
    remote = getattr(config, "auto_map", {}) if _is_remote(config) else {}
    offered = {
        auto: remote.get(auto, "").rpartition(".")[2] or names.get(config.model_type)
        for auto, names in _LANGUAGE_MODELS.items()
    }
    own = [auto for auto, name in offered.items() if name in (config.architectures or ())]
    known = [auto for auto, name in offered.items() if name]
    if is_composite(config):  # if it names no class, a tower in the config is one in the weights
        known.reverse()
    return next(iter(own + known), "AutoModelForCausalLM")


class _Classifier(GenericForSequenceClassification):
    """A sequence classifier for a family that has none in transformers.

    It has the weight names of transformers' own classifiers, and pools as they do.
    """

    config: Any

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if (body := self.get_submodule("model")).can_generate():  # Llama 4 has no headless class
            body.set_output_embeddings(None)

    @classmethod
    def from_config(cls, config: Any, trust_remote_code: bool = False, **options: Any) -> Any:
        return cls._from_config(config, **options)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **more: Any) -> Any:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "use_cache": False}
        if more.get("pixel_values") is None:
            states = decoder_of(self)(**inputs).last_hidden_state
        else:
            media = {k: v for k, v in more.items() if isinstance(v, Tensor) and k != "labels"}
            states = _states_of_whole(self.get_submodule("model"), inputs | media)
        pad = self.config.get_text_config().pad_token_id
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        last = (places * (input_ids != (-1 if pad is None else pad))).argmax(-1)
        rows = torch.arange(len(states), device=states.device)
        return SequenceClassifierOutput(logits=self.score(states[rows, last.to(states.device)]))


def _states_of_whole(body: Any, inputs: dict[str, Any]) -> Tensor:
    """The last hidden states of a multimodal model, which may be one that expects a head."""
    if not body.can_generate():
        return body(**inputs).last_hidden_state
    body.set_output_embeddings(torch.nn.Identity())
    try:
        return body(**inputs).logits
    finally:
        body.set_output_embeddings(None)


@cache
def _classifier_like(language_model: Any) -> Any:
    """`_Classifier` on the base class of the language model's family."""
    family = next(
        each
        for each in language_model.__mro__[1:]
        if issubclass(each, transformers.PreTrainedModel) and not each.can_generate()
    )
    name = language_model.__name__.rpartition("For")[0] or language_model.__name__
    # transformers reads a class's module to learn which kernels and weight names it takes.
    keys = {"__module__": family.__module__, "config_class": language_model.config_class}
    return type(f"{name}ForSequenceClassification", (_Classifier, family), keys)
