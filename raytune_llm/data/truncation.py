"""Bringing a group within `cutoff_len`."""

from collections.abc import Iterator
from dataclasses import dataclass

from raytune_llm.data.groups import Completion, Group
from raytune_llm.data.images.tokens import images_in
from raytune_llm.errors import BadRow

_NOTHING = Completion([], [])
# A processor writes up to this many tokens before and after an image, such as <|vision_start|>.
_AROUND_IMAGE = 4


@dataclass(frozen=True)
class Truncator:
    """Truncation only removes tokens, so an unfinished answer never gets a stop token.

    Each side of a pair keeps at least what it would keep beside a shorter one. An image is removed
    only with all that follows it; any other cut at an image raises BadRow.
    """

    tokens: int  # `cutoff_len`
    reserved: int  # the minimum tokens left for an answer
    suffix: int  # the length of the generation prompt, which is kept at a prompt's end
    bos_id: int | None

    def too_long(self, length: int, has_images: bool) -> BadRow:
        fix = (
            "lower `image_max_pixels`" if has_images else "set `truncation_strategy` to truncate it"
        )
        return BadRow(
            "too long",
            f"it has {length:,} tokens and the limit is {self.tokens:,}; raise `cutoff_len`, "
            f"or {fix}",
            length,
        )

    def keep_start(self, groups: list[Group]) -> list[Group]:
        """`right` truncation. A later turn whose prompt leaves it no room is left out."""
        later = [group for group in groups[1:] if len(group.prompt) <= self._prompt_room(group)]
        return list(map(self._start_of, [groups[0], *later]))

    def keep_end(self, group: Group, is_text: bool) -> Group:
        """`left` truncation. It keeps the BOS, and as much of the last answer as it can."""
        if group.length <= self.tokens:
            return group
        context, answers = _at_last_answer(group)
        if is_text and answers:
            context, answers = _sequence(group), [_NOTHING]
        room = max((self._answer_room(context, answer) for answer in answers), default=0)
        excess = max(len(context.ids) + room - self.tokens, 0)
        bos = int(context.ids[0] == self.bos_id)
        self._spare_images(context.ids, range(bos, bos + excess), group)
        context = _joined(_part(context, 0, bos), _part(context, bos + excess, None))
        return _group(context, [_part(answer, 0, room) for answer in answers])

    def split(self, group: Group) -> Iterator[Group]:
        """`split`: blocks that overlap by one token, so that each token is predicted once."""
        whole = _sequence(group)
        for start in range(0, len(whole.ids) - 1, self.tokens - 1):
            block = _trimmed(_part(whole, start, start + self.tokens))
            if len(block.ids) > 1:
                self._spare_images(whole.ids, range(start), group)
                yield _group(block, [_NOTHING])

    def _spare_images(self, ids: list[int], removed: range, group: Group) -> None:
        """Refuses to remove tokens at an image, since what comes after them is kept."""
        for image in images_in(ids) if removed else ():
            start, stop = image.start - _AROUND_IMAGE, image.stop + _AROUND_IMAGE
            if removed.start < stop and start < removed.stop:
                raise BadRow(
                    "image past the limit",
                    f"it has {group.length:,} tokens, and cutting it to {self.tokens:,} would "
                    "remove an image; raise `cutoff_len`, or lower `image_max_pixels`",
                    group.length,
                )

    def _prompt_room(self, group: Group) -> int:
        return self.tokens - min(self.reserved, group.length - len(group.prompt))

    def _start_of(self, group: Group) -> Group:
        prompt, kept = group.prompt, self._prompt_room(group)
        if len(prompt) > kept:
            suffix = min(self.suffix, kept - 1)
            self._spare_images(prompt, range(kept - suffix, len(prompt) - suffix), group)
            prompt = prompt[: kept - suffix] + prompt[len(prompt) - suffix :]
        room = self.tokens - len(prompt)
        return Group(prompt, [_trimmed(_part(each, 0, room)) for each in group.completions])

    def _answer_room(self, context: Completion, answer: Completion) -> int:
        """The answer's token budget: all of it if some prompt fits too, or else a share."""
        length = len(answer.ids)
        if length + self.suffix + 2 <= self.tokens:
            return length
        return min(length, max(self.tokens // 2, self.reserved, self.tokens - len(context.ids)))


def trained_whole(group: Group) -> Group:
    """With weight 1 on every token after the first, except an image's."""
    ids = group.prompt + group.completions[0].ids
    return _group(Completion(ids, [float(id >= 0) for id in ids]), [_NOTHING])


def _at_last_answer(group: Group) -> tuple[Completion, list[Completion]]:
    """Splits a group into the context, with its weights, and the last answer or pair."""
    if len(group.completions) != 1:
        return _untrained(group.prompt), group.completions
    whole = _sequence(group)
    start = len(whole.ids) - whole.weights[::-1].index(0.0)
    return _part(whole, 0, start), [_part(whole, start, None)]


def _group(context: Completion, answers: list[Completion]) -> Group:
    """A group whose prompt is the context up to its first trained token after position 0."""
    trained = (index for index, weight in enumerate(context.weights) if index and weight)
    start = next(trained, len(context.ids))
    rest = _part(context, start, None)
    return Group(context.ids[:start], [_joined(rest, answer) for answer in answers])


def _sequence(group: Group) -> Completion:
    return _joined(_untrained(group.prompt), group.completions[0])


def _untrained(ids: list[int]) -> Completion:
    return Completion(ids, [0.0] * len(ids))


def _joined(first: Completion, second: Completion) -> Completion:
    return Completion(first.ids + second.ids, first.weights + second.weights)


def _part(tokens: Completion, start: int, end: int | None) -> Completion:
    return Completion(tokens.ids[start:end], tokens.weights[start:end])


def _trimmed(tokens: Completion) -> Completion:
    """Drops what follows the last trained token, since it cannot affect the loss."""
    end = max((index + 1 for index, weight in enumerate(tokens.weights) if weight), default=0)
    return _part(tokens, 0, end)
