"""The settings that say which rows are read, and what becomes of them."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.option import option

Truncation = Literal["delete", "left", "right", "split"]
MixStrategy = Literal["concat", "interleave_under", "interleave_over", "interleave_once"]
LossScale = Literal["default", "last_round", "all"]


@dataclass(frozen=True, kw_only=True)
class SourceSettings:
    dataset: tuple[str, ...] = option(
        (), help="The rows: files, folders, globs, URIs, hub ids or registry names."
    )
    dataset_dir: str = option("data", help="The folder that holds dataset_info.json.", min_length=1)
    subset: str | None = option(None, help="The subset of hub datasets; or write `id:subset`.")
    split: str | None = option(None, help="The split of hub datasets and folders (default: train).")
    columns: dict[str, str] = option(
        {}, help="The column that holds each field, such as {prompt: ask, response: reply}."
    )
    max_samples: int | None = option(None, help="Read only this many rows of each dataset.", ge=1)


@dataclass(frozen=True, kw_only=True)
class DataSettings(SourceSettings):
    streaming: bool = option(False, help="Read and tokenise while training. It needs `max_steps`.")
    tokenized_path: str | None = option(None, help="A folder that keeps tokenised data for reuse.")
    overwrite_cache: bool = option(False, help="Tokenise again, and replace what was kept.")
    preprocessing_num_workers: int | None = option(
        None, help="Processes that tokenise at once (default: one per free core).", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class LengthSettings:
    cutoff_len: int = option(2048, help="The most tokens in a sequence.", ge=2)
    truncation_strategy: Truncation | None = option(
        None, help="What becomes of a longer row (default: split plain text, delete the rest)."
    )
    reserved_label_len: int = option(1, help="The least room that a cut leaves an answer.", ge=1)


@dataclass(frozen=True, kw_only=True)
class OrderSettings:
    mix_strategy: MixStrategy = option("concat", help="How several datasets become one.")
    interleave_probs: tuple[float, ...] = option(
        (), help="A weight for each dataset when interleaving (default: in rotation)."
    )
    num_samples: int | None = option(
        None, help="Draw this many rows of each dataset, repeating rows if it has fewer.", ge=1
    )
    disable_shuffling: bool = option(False, help="Train in file order.")
    buffer_size: int = option(16384, help="Rows shuffled together under `streaming`.", ge=1)
    packing: bool = option(
        False,
        help="Fill each step with global_batch_size x cutoff_len tokens of whole rows. On in pt.",
    )


@dataclass(frozen=True, kw_only=True)
class MaskSettings:
    loss_scale: LossScale = option(
        "default", help="What is trained: every answer, the last answer, or all the tokens."
    )
    mask_history: bool = option(False, help="The same as `loss_scale: last_round`.")
    train_on_prompt: bool = option(False, help="The same as `loss_scale: all`.")

    @property
    def asked(self) -> set[LossScale]:
        """What the three keys ask for. More than one is a contradiction."""
        scales: dict[LossScale, bool] = {
            "last_round": self.mask_history,
            "all": self.train_on_prompt,
        }
        return {self.loss_scale, *(scale for scale, on in scales.items() if on)} - {"default"}

    @property
    def scale(self) -> LossScale:
        return next(iter(self.asked), "default")


@dataclass(frozen=True, kw_only=True)
class TemplateSettings:
    template: str | None = option(
        None, help="A template's name or a .jinja file (default: the model's own chat template)."
    )
    default_system: str | None = option(
        None, help="The system prompt of conversations that have none."
    )
    enable_thinking: bool | None = option(
        None, help="Whether answers start with reasoning (default: as the template has it)."
    )
