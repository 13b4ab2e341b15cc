"""Which base and earlier adapters an adapter belongs on.

Any weights of the same shape would take it without complaint, and give wrong outputs.
"""

import filecmp
import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from raytune_llm.errors import UserError
from raytune_llm.hub.repo import Repo, look_up
from raytune_llm.models.origin import MERGED_ADAPTERS, ORIGIN_FILE, Origin, read_json

log = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"

_SAMPLES_PER_FILE = 256
_WITHHELD = "adapter_on_changed_base"


class Adapter(NamedTuple):
    repo: Repo
    config: dict[str, Any]
    is_withheld: bool = False  # see `withhold_config`

    @property
    def scores(self) -> bool:
        return self.config.get("task_type") == "SEQ_CLS"

    @property
    def weights_file(self) -> Path | None:
        return self.repo.file("adapter_model.safetensors") or self.repo.file("adapter_model.bin")

    def equals(self, other: "Adapter") -> bool:
        mine, theirs = self.weights_file, other.weights_file
        return bool(mine and theirs and filecmp.cmp(mine, theirs, shallow=False))


def read_adapter(repo: Repo) -> Adapter | None:
    """None if the repo holds no adapter."""
    if (path := repo.file(ADAPTER_CONFIG)) is None:
        return None
    config = read_json(path)
    return Adapter(repo, peft_config_in(config), _WITHHELD in config)


def peft_config_in(stored: dict[str, Any]) -> dict[str, Any]:
    """The PEFT config in the content of an adapter_config.json, even if it is withheld."""
    return dict(stored.get(_WITHHELD, stored))


def trained_token_ids(config: dict[str, Any]) -> set[int]:
    """The single rows of the embeddings or the head that an adapter trains."""
    rows = config.get("trainable_token_indices") or []
    return {id for each in rows.values() for id in each} if isinstance(rows, dict) else set(rows)


def withhold_config(folder: Path) -> None:
    """Makes other tools fail on an adapter that would give wrong outputs on its plain base.

    PEFT quotes a `peft_type` that it does not know, so that is where the advice goes.
    """
    config = read_json(folder / ADAPTER_CONFIG)
    shown = {
        "peft_type": "This adapter was trained on a changed base. Run `raytune-llm export` on it.",
        "base_model_name_or_path": config["base_model_name_or_path"],
        _WITHHELD: config,
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(shown, indent=2) + "\n")


def stacked(given: Sequence[Adapter], adapter: Adapter, origin: Origin) -> tuple[Adapter, ...]:
    """The chain with `adapter` added, after any that it was trained on and `given` lacks."""
    under = []
    for number in range(origin.merged_adapters):
        folder = Repo(f"{adapter.repo.location(weights=True)}/{MERGED_ADAPTERS}/{number}")
        if (found := read_adapter(folder)) is None:
            raise UserError(f"{adapter.repo} was trained on top of {folder}, which is missing.")
        under.append(found)
    if any(map(adapter.equals, given)):
        raise UserError(f"The adapter {adapter.repo} would be applied twice. Give it once.")
    if under and (len(given) > len(under) or not all(map(Adapter.equals, given, under))):
        raise UserError(
            f"{adapter.repo} was trained on top of other adapters than those before it. It brings "
            "its own, so give it first."
        )
    return (*given, *under[len(given) :], adapter)


def fingerprint(base: Repo) -> str | None:
    """A hash of a local folder's weights, sampled from a few places in each file."""
    files = (
        [] if base.hub else sorted(Path(base.location(weights=True)).glob("*model*.safetensors"))
    )
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            for sample in range(1, _SAMPLES_PER_FILE + 1):
                file.seek(path.stat().st_size * sample // (_SAMPLES_PER_FILE + 1))
                digest.update(file.read(64))
    return digest.hexdigest()[:16] if files else None


def require_same_base(base: Repo, adapter: Adapter, origin: Origin) -> None:
    """Compare the fingerprints if both sides have one, and otherwise the names."""
    made_for = str(origin.base.get("name") or adapter.config.get("base_model_name_or_path") or "")
    if (then := origin.base.get("fingerprint")) and (now := fingerprint(base)):
        if then != now:
            raise UserError(
                f"The adapter {adapter.repo} was trained on other weights than {base} holds: on "
                f"{made_for}, as it was then. If they are the same, and only saved anew, remove "
                f"`fingerprint` from its {ORIGIN_FILE}."
            )
        return
    entry = look_up(base.name)
    names = [name.lower() for name in (base.name, *(entry[:3] if entry else ()))]
    is_folder = bool(made_for) and Path(made_for).is_dir()
    if (
        not made_for
        or made_for.lower() in names
        or (is_folder and not base.hub and Path(made_for).samefile(base.name))
    ):
        return
    mismatch = f"The adapter {adapter.repo} was made for {made_for}, and the model is {base}."
    is_id = made_for.count("/") == 1 and not made_for.startswith((".", "/")) and not is_folder
    may_be_a_copy = Path(made_for).name.lower() in {Path(name).name for name in names}
    if (is_id if base.hub else is_folder) and not may_be_a_copy:
        raise UserError(f"{mismatch} Give the adapter as `model_name_or_path` to use its own base.")
    log.warning("%s Make sure that they are the same weights.", mismatch)
