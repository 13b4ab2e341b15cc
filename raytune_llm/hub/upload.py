"""Uploading a folder to Hugging Face."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from raytune_llm.errors import UserError, first_line

_WEIGHT_FILES = [
    "model.safetensors",
    "model.safetensors.index.json",
    "model-?????-of-?????.safetensors",
]


class Upload:
    """The repository is made at once, so that a wrong name or token shows before any work."""

    def __init__(self, id: str, private: bool, token: str | None) -> None:
        self._api, self._id = huggingface_hub.HfApi(token=token), id
        with _refusal(f"Cannot create {id} on Hugging Face. It needs a token that may write"):
            self.url = str(self._api.create_repo(id, private=private, exist_ok=True))

    def send(self, folder: Path) -> None:
        retry = f"hf upload {self._id} {folder}"
        with _refusal(f"The export is complete, and its upload failed. Try again with `{retry}`"):
            self._api.upload_folder(
                repo_id=self._id,
                folder_path=folder,
                # Shards of an earlier upload would otherwise be loaded in place of these.
                delete_patterns=_WEIGHT_FILES,
            )


@contextmanager
def _refusal(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises many kinds, with no common base
        raise UserError(f"{message}.\n  {first_line(error)}") from None
