"""Settings of the data: sources, chat template, length, order and loss masking."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from raytune_llm.config.option import (
    Unused,
    changed,
    option,
)
from raytune_llm.errors import UserError

Truncation = Literal["delete", "left", "right", "split"]
MixStrategy = Literal["concat", "interleave_under", "interleave_over", "interleave_once"]
LossScale = Literal["default", "last_round", "all"]

# What the conversation, the tokenizer or Jinja gives a template, and what transformers' renderer
# takes for itself.
_RESERVED_KWARG = re.compile(
    r"""messages|conversations?|tools|add_generation_prompt|continue_final_message|chat_template
    |tokenize|return_assistant_tokens_mask|printed_dates|saved_kwargs|(bos|eos|unk|sep|pad|cls|mask)_token
    |strftime_now|raise_exception|namespace|dict|range|self|[Tt]rue|[Ff]alse|[Nn]one|null""",
    re.VERBOSE,
)
_JSON_SCALAR = re.compile(r'-?(0|[1-9]\d*)(\.\d+)?|"[^"\\]*"')
_HOST = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?")
_WORDS = {"null": None, "~": None} | dict.fromkeys(("true", "yes", "on"), True)
_WORDS |= dict.fromkeys(("false", "no", "off"), False)


@dataclass(frozen=True, kw_only=True)
class TemplateSettings:
    template: str | None = option(
        None, help="Chat template: a name or a .jinja file (default: the model's own)."
    )
    default_system: str | None = option(
        None, help="System prompt for conversations that have none."
    )
    enable_thinking: bool | None = option(
        None, help="Whether responses start with reasoning (default: as the chat template has it)."
    )
    chat_template_kwargs: dict[str, Any] = option(
        {}, help="Variables for the chat template, such as {reasoning_effort: low}."
    )

    def __post_init__(self) -> None:
        given = typed_values(self.chat_template_kwargs)
        if fault := fault_in_kwargs(given):
            raise UserError(f"{fault}.")
        if {self.enable_thinking, given.get("enable_thinking")} == {True, False}:
            raise UserError(
                "`enable_thinking` and `chat_template_kwargs.enable_thinking` contradict each "
                "other. Keep one of them."
            )

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """`chat_template_kwargs` as the template gets them, with `enable_thinking`."""
        layers = (
            {"enable_thinking": self.enable_thinking},
            typed_values(self.chat_template_kwargs),
        )
        return {key: value for each in layers for key, value in each.items() if value is not None}


def is_reserved_kwarg(name: str) -> bool:
    return bool(_RESERVED_KWARG.fullmatch(name))


def fault_in_kwargs(kwargs: Mapping[str, Any]) -> str:
    """Why a config, a row or a request cannot give these to a template. Empty if it can."""
    for key in kwargs:
        if not key.isidentifier():
            return f"`chat_template_kwargs` has the key {key!r:.60}, which is no variable's name"
        if is_reserved_kwarg(key):
            return f"`chat_template_kwargs` cannot set `{key}`, which is not a template's setting"
    if not isinstance(kwargs.get("enable_thinking"), bool | None):
        return "`chat_template_kwargs.enable_thinking` must be true or false"
    try:
        json.dumps(kwargs, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return "`chat_template_kwargs` takes only what JSON can hold"
    return ""


def typed_values(value: Any) -> Any:
    """Flags and YAML give every value as text, and to a template "false" would be true."""
    if isinstance(value, Mapping):
        return {key: typed_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(typed_values, value))
    if not isinstance(value, str):
        return value
    if _JSON_SCALAR.fullmatch(value):
        return json.loads(value, strict=False)
    return _WORDS.get(value.lower(), value)


@dataclass(frozen=True, kw_only=True)
class SourceSettings:
    dataset: tuple[str, ...] = option(
        (),
        help="Datasets to read: files, folders, globs, URIs, hub ids or names in "
        "dataset_info.json.",
    )
    dataset_dir: str = option("data", help="Folder that holds dataset_info.json.", min_length=1)
    subset: str | None = option(
        None, help="Subset (configuration) of hub datasets; or write `id:subset`."
    )
    split: str | None = option(
        None, help="Split to read from hub datasets and folders (default: train)."
    )
    columns: dict[str, str] = option(
        {}, help="Dataset column that holds each field, such as {prompt: ask, response: reply}."
    )
    max_samples: int | None = option(
        None, help="Read only the first this many rows of each dataset.", ge=1
    )
    media_dir: str | None = option(
        None,
        help="Folder or URI where the paths of images start (default: the data file's folder).",
    )
    image_hosts: tuple[str, ...] = option(
        (), help="Hosts from which the rows' image URLs may be fetched (default: none)."
    )

    def __post_init__(self) -> None:
        for host in self.image_hosts:
            if not _HOST.fullmatch(host):
                raise UserError(
                    "`image_hosts` takes whole names of hosts, such as images.example.com, with no "
                    "scheme, path or wildcard."
                )


@dataclass(frozen=True, kw_only=True)
class DataSettings(SourceSettings):
    streaming: bool = option(
        False, help="Read and tokenise the data while training. Requires `max_steps`."
    )
    tokenized_path: str | None = option(
        None, help="Folder that caches tokenised data for later runs."
    )
    overwrite_cache: bool = option(
        False, help="Tokenise again, and replace the cache in `tokenized_path`."
    )
    preprocessing_num_workers: int | None = option(
        None, help="Number of processes that tokenise (default: one per free core).", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class LengthSettings:
    cutoff_len: int = option(2048, help="Maximum length of a sequence, in tokens.", ge=2)
    truncation_strategy: Truncation | None = option(
        None,
        help="What to do with a row longer than `cutoff_len` (default: split plain text, delete "
        "any other row).",
    )
    reserved_label_len: int = option(
        1, help="Minimum number of tokens that truncation leaves for the response.", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class OrderSettings:
    mix_strategy: MixStrategy = option(
        "concat", help="How several datasets are combined: concatenated or interleaved."
    )
    interleave_probs: tuple[float, ...] = option(
        (), help="Sampling weight of each dataset when interleaving (default: round robin)."
    )
    num_samples: int | None = option(
        None, help="Sample this many rows from each dataset, repeating rows if it has fewer.", ge=1
    )
    disable_shuffling: bool = option(
        False, help="Train on the rows in file order, without shuffling."
    )
    buffer_size: int = option(
        16384, help="Size of the shuffle buffer under `streaming`, in rows.", ge=1
    )
    packing: bool = option(
        False,
        help="Fill each step with whole rows, up to global_batch_size x cutoff_len tokens. On by "
        "default in pt.",
    )


@dataclass(frozen=True, kw_only=True)
class MaskSettings:
    loss_scale: LossScale = option(
        "default",
        help="Tokens that the loss covers: every assistant turn, the last assistant turn, or all "
        "tokens.",
    )
    mask_history: bool = option(
        False, help="Train only on the last assistant turn, as `loss_scale: last_round` does."
    )
    train_on_prompt: bool = option(
        False, help="Train on the prompt's tokens too, as `loss_scale: all` does."
    )

    @property
    def asked(self) -> set[LossScale]:
        """The loss scales that the three options ask for. More than one is a contradiction."""
        scales: dict[LossScale, bool] = {
            "last_round": self.mask_history,
            "all": self.train_on_prompt,
        }
        return {self.loss_scale, *(scale for scale, on in scales.items() if on)} - {"default"}

    @property
    def scale(self) -> LossScale:
        return next(iter(self.asked), "default")


def check_data(data: DataSettings, length: LengthSettings, order: OrderSettings) -> Unused:
    if length.reserved_label_len >= length.cutoff_len:
        raise UserError("`reserved_label_len` leaves no room for a prompt. Raise `cutoff_len`.")
    weights, datasets = order.interleave_probs, len(data.dataset)
    if weights and order.mix_strategy == "concat":
        raise UserError("`interleave_probs` needs a `mix_strategy` such as interleave_over.")
    if weights and (len(weights) != datasets or min(weights) <= 0):
        raise UserError(f"`interleave_probs` needs {datasets} weights above 0, one per dataset.")

    truncates = length.truncation_strategy in ("left", "right")
    # Each option's section, whether it takes effect, and the reason if it does not.
    conditions = {
        "overwrite_cache": (data, data.tokenized_path, "`tokenized_path` is not set"),
        "preprocessing_num_workers": (data, not data.streaming, "`streaming` is on"),
        "reserved_label_len": (length, truncates, "`truncation_strategy` is not left or right"),
        "mix_strategy": (order, datasets > 1, "there is one dataset"),
        "buffer_size": (order, data.streaming, "without `streaming` all rows are shuffled"),
    }
    return {
        key: reason
        for key, (section, is_met, reason) in conditions.items()
        if changed(section, key) and not is_met
    }


def check_masking(masking: MaskSettings) -> None:
    if len(masking.asked) > 1:
        raise UserError(
            "`mask_history`, `train_on_prompt` and `loss_scale` ask for different tokens to be "
            "trained. Keep one of them."
        )
