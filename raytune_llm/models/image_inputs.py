"""What the text decoder is given for the tokens of one forward pass, when some are images'.

It runs on ids as ever. Features replace some of the embeddings, and M-RoPE models get a position
on each axis. A layout chooses and orders the tokens with `at`, as it does the ids.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from raytune_llm.data.groups import Group
from raytune_llm.data.images.tokens import ImageToken, PlacedImage, images_in
from raytune_llm.models.hardware import to_device
from raytune_llm.models.two_way import TwoWay
from raytune_llm.models.vision import ImageFeatures, VisionTower, on_embedding, require_tower

Indices = NDArray[np.int64]


class Stretch(NamedTuple):
    """Consecutive tokens of a sequence. They may begin or end inside an image."""

    ids: Sequence[int]
    start: int  # in the sequence
    images: Sequence[PlacedImage]  # all of the sequence's

    @property
    def shown(self) -> list[PlacedImage]:
        """The images that have tokens in it."""
        stop = self.start + len(self.ids)
        return [each for each in self.images if each.overlaps(self.start, stop)]


@dataclass(frozen=True)
class ImageInputs:
    """The arrays are on the host, with the tokens' shape last."""

    ids: Indices
    rows: Indices  # each token's row of `states`, or -1 if it keeps its embedding
    positions: Indices | None  # [axes, ...] for M-RoPE
    states: list[Tensor]  # as in `ImageFeatures`, for all the images
    two_way_layers: frozenset[bool]

    def at(self, tokens: Indices) -> "ImageInputs":
        positions = None if self.positions is None else self.positions[:, tokens]
        return replace(self, ids=self.ids[tokens], rows=self.rows[tokens], positions=positions)

    def two_way(self, lengths: Sequence[int]) -> TwoWay | None:
        """For one row of tokens, which is made of spans or chunks of these lengths."""
        if not self.two_way_layers:
            return None
        blocks = []
        for start, stop in pairwise([0, *accumulate(lengths)]):
            edges = np.diff(self.rows[start:stop] >= 0, prepend=False, append=False)
            blocks += [slice(*pair) for pair in (start + np.flatnonzero(edges)).reshape(-1, 2)]
        return TwoWay(blocks, self.two_way_layers) if blocks else None

    @contextmanager
    def applied(self, embeddings: nn.Module, device: torch.device) -> Iterator[dict[str, Any]]:
        """For tokens as [rows, length]. Gives the decoder's arguments that images change."""
        arguments: dict[str, Any] = {"input_ids": to_device(self.ids, device)}
        if self.positions is not None:
            arguments["position_ids"] = to_device(self.positions, device)
        features, *deepstack = self.states
        is_feature, rows = to_device(self.rows >= 0, device), to_device(self.rows.clip(0), device)
        if deepstack:
            used = to_device(self.rows[self.rows >= 0], device)
            arguments["visual_pos_masks"] = is_feature
            arguments["deepstack_visual_embeds"] = [each[used] for each in deepstack]

        def with_features(_: Tensor, embedded: Tensor) -> Tensor:
            return torch.where(is_feature[..., None], features[rows].to(embedded), embedded)

        with on_embedding(embeddings, with_features):
            yield arguments


def stretches_of(groups: Sequence[Group]) -> list[Stretch]:
    """In the order of a `Batch`'s tokens."""
    stretches = []
    for group in groups:
        images, length = images_in(group.prompt), len(group.prompt)
        stretches.append(Stretch(group.prompt, 0, images))
        for completion in group.completions:
            later = [each._replace(start=each.start + length) for each in images_in(completion.ids)]
            stretches.append(Stretch(completion.ids, length, images + later))
    return stretches


def count_images(groups: Sequence[Group]) -> int:
    """How often the tower runs for a micro-batch."""
    return len(_distinct_images(stretches_of(groups)))


def _distinct_images(stretches: Sequence[Stretch]) -> list[ImageToken]:
    return list(dict.fromkeys(each.token for stretch in stretches for each in stretch.shown))


def read_images(
    tower: VisionTower | None, stretches: Sequence[Stretch], passes: int = 0
) -> ImageInputs | None:
    """Runs the tower once for each image. None if the decoder needs nothing but the ids.

    `passes` is the most images that any worker has now. Where the workers must stay in step, a
    dummy image makes up the difference, and gets a gradient of zeros.
    """
    tokens = _distinct_images(stretches)
    passes = max(passes, tower.least_passes) if tower and tower.runs_in_step else 0
    if not (tokens or passes):
        return None
    tower = require_tower(tower)
    features: dict[int, ImageFeatures] = {token: tower.features(token) for token in tokens}
    features |= {n: tower.dummy_call().features for n in range(passes - len(tokens))}

    def advance(token: ImageToken) -> int:
        return features[token].advance if token in features else tower.advance(token)

    return lay_out(stretches, features, advance, tower.two_way)


def lay_out(
    stretches: Sequence[Stretch],
    features: Mapping[int, ImageFeatures],
    advance: Callable[[ImageToken], int],
    two_way_layers: frozenset[bool],
) -> ImageInputs:
    """The stretches end to end. `features` has those of each image that is shown, by its token."""
    counts = [len(each.states[0]) for each in features.values()]
    first_rows = dict(zip(features, accumulate([0, *counts]), strict=False))
    offsets = next(iter(features.values())).offsets
    ids, rows, positions = [], [], []
    for stretch in stretches:
        places = np.arange(stretch.start, stretch.start + len(stretch.ids))
        ids.append(np.array(stretch.ids, np.int64))
        rows.append(np.full(len(places), -1))
        positions.append(np.tile(places, (1 if offsets is None else len(offsets), 1)))
        for image in stretch.images:
            inside = (places >= image.start) & (places < image.stop)
            if inside.any():
                own, within = features[image.token], places[inside] - image.start
                own_rows = first_rows[image.token] + own.is_feature.cumsum() - 1
                ids[-1][inside] = own.ids[within]
                rows[-1][inside] = np.where(own.is_feature, own_rows, -1)[within]
                if own.offsets is not None:
                    positions[-1][:, inside] += own.offsets[:, within] - within
            if (after := places >= image.stop).any():
                positions[-1][:, after] += advance(image.token) - len(image.token.ids)
    layers = zip(*(each.states for each in features.values()), strict=True)
    return ImageInputs(
        np.concatenate(ids),
        np.concatenate(rows),
        None if offsets is None else np.concatenate(positions, axis=1),
        [torch.cat(layer) for layer in layers],
        two_way_layers,
    )
