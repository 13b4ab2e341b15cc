"""Datasets on Hugging Face and ModelScope."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.sources.columnar import as_rows
from raytune_llm.data.sources.source import RawRow
from raytune_llm.errors import UserError, first_line
from raytune_llm.hub.repo import HUBS, Hub, modelscope_client

_ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class HubDataset:
    """A split of a dataset on a hub."""

    hub: Hub
    id: str
    subset: str | None
    splits: tuple[str, ...]  # the first that it has is read
    folder: str | None = None
    streams: bool = False
    token: str | None = field(default=None, repr=False, compare=False)

    def rows(self, columns: Columns) -> Iterator[RawRow]:
        if self.hub == "ms":
            modelscope_client()  # that it is missing has a message of its own
        try:
            # As Python values, an answer such as `46.` in a JSON column would become a number.
            # An image would be decoded, or fetched from wherever its path says.
            batches = self._open().with_format("arrow").iter(_ROWS_AT_ONCE)
            yield from as_rows(batches, self.id, columns)
        except UserError:
            raise
        except Exception as error:  # the clients raise many kinds, with no common base
            cause = first_line(error)
            cause = cause.replace(self.token, "***") if self.token else cause  # a hub may quote it
            raise UserError(f"{self._advice(error)}\n  {cause}") from None

    def _open(self) -> Any:
        import datasets

        origin, token = self.id, self.token
        if self.hub == "ms":
            origin = modelscope_client().dataset_snapshot_download(self.id, token=token)
            token = None  # `datasets` would send it to Hugging Face
        # A lone split goes to the library, which also understands `train[:100]`.
        split = self.splits[0] if len(self.splits) == 1 else None
        # Left on, each load contacts hosts that the user did not name: one that counts downloads,
        # and datasets-server.<mirror>, which would get the token.
        with mock.patch.multiple(
            datasets.config,
            HF_UPDATE_DOWNLOAD_COUNTS=False,
            USE_PARQUET_EXPORT=datasets.config.HF_ENDPOINT == "https://huggingface.co",
        ):
            found = datasets.load_dataset(
                origin, self.subset, self.folder, split=split, streaming=self.streams, token=token
            )
        if split:
            return found
        if chosen := [name for name in self.splits if name in found]:
            return found[chosen[0]]
        raise ValueError(f"Its splits are {', '.join(found)}.")

    def _advice(self, error: BaseException) -> str:
        hub, key, variable = HUBS[self.hub]
        if not _is_refusal(error):
            return (
                f"There is no file {self.id}, and {hub} cannot give a dataset of that name. Check "
                "the name, the subset and the split."
            )
        refusal = f"{hub} does not give the dataset {self.id}"
        if self.token:
            return (
                f"{refusal} to this token. Check the name, and that the token in `{key}` or "
                f"{variable} may read it. If it is gated, accept its terms."
            )
        return (
            f"{refusal} without a token. If it is private or gated, set `{key}` or {variable}. "
            "Otherwise check the name; no file has it either."
        )


def _is_refusal(error: BaseException) -> bool:
    """A hub answers for a private dataset as for one that does not exist."""
    from datasets.exceptions import DatasetNotFoundError

    status = getattr(getattr(error, "response", None), "status_code", None)
    return isinstance(error, DatasetNotFoundError) or status in (401, 403, 404)
