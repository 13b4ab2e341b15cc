"""A checkpoint's own processor, which turns an image into placeholder tokens and pixels."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from raytune_llm.hub.repo import Repo

if TYPE_CHECKING:
    import PIL.Image


@dataclass(frozen=True)
class ProcessorSource:
    """It is picklable, and loads nothing until an image comes."""

    repo: Repo
    placeholder_id: int  # the token whose embedding an image's feature replaces
    trust_remote_code: bool = False

    def load(self) -> Any:
        return _load(self)

    def model_inputs(self, picture: "PIL.Image.Image", following: str = "") -> dict[str, Any]:
        """The tensors for the model's own forward pass on one row: the image, and then a text."""
        processor = self.load()
        text = processor.image_token + following
        return dict(
            processor(
                images=[[picture]], text=[text], add_special_tokens=False, return_tensors="pt"
            )
        )


@cache
def _load(source: ProcessorSource) -> Any:
    import transformers

    return transformers.AutoProcessor.from_pretrained(
        source.repo.location(), trust_remote_code=source.trust_remote_code, **source.repo.options
    )
