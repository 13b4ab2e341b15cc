"""Datasets on the Hugging Face and ModelScope hubs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.sources.columnar import as_rows
from raytune_llm.data.sources.source import RawRow
from raytune_llm.errors import UserError, first_line
from raytune_llm.hub.repo import Hub, modelscope_client

_ROWS_AT_ONCE = 16


@dataclass(frozen=True)
class HubDataset:
    hub: Hub
    id: str
    subset: str | None
    splits: tuple[str, ...]  # the first that it has is read
    folder: str | None = None
    streams: bool = False

    def rows(self, columns: Columns) -> Iterator[RawRow]:
        if self.hub == "ms":
            modelscope_client()  # that it is missing has a message of its own
        try:
            # As Python values, an answer such as `46.` in a JSON column would become a number.
            yield from as_rows(self._open().with_format("arrow").iter(_ROWS_AT_ONCE), self.id)
        except UserError:
            raise
        except Exception as error:  # the clients raise many kinds, with no common base
            hub = "ModelScope" if self.hub == "ms" else "Hugging Face"
            raise UserError(
                f"There is no file {self.id}, and {hub} cannot give a dataset of that name. Check "
                f"the name, the subset and the split.\n  {first_line(error)}"
            ) from None

    def _open(self) -> Any:
        import datasets

        origin = self.id
        if self.hub == "ms":
            origin = modelscope_client().dataset_snapshot_download(self.id)
        # A lone split goes to the library, which also understands `train[:100]`.
        split = self.splits[0] if len(self.splits) == 1 else None
        # Left on, each load reports itself to a host that the user did not name.
        with mock.patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False):
            found = datasets.load_dataset(
                origin, self.subset, data_dir=self.folder, split=split, streaming=self.streams
            )
        if split:
            return found
        if chosen := [name for name in self.splits if name in found]:
            return found[chosen[0]]
        raise ValueError(f"Its splits are {', '.join(found)}.")
