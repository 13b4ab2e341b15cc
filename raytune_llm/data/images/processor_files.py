"""The files of a checkpoint's processor: reading the image settings, and copying them changed."""

import json
import re
from pathlib import Path
from typing import Any

from raytune_llm.errors import UserError
from raytune_llm.hub.repo import Repo

_WHOLE, _OF_IMAGES = "processor_config.json", "preprocessor_config.json"
# Not the processor's chat_template.json, which it would prefer to the template that was trained.
_SAVED = (_WHOLE, _OF_IMAGES, "video_preprocessor_config.json", "audio_tokenizer_config.json")


def stored_settings(repo: Repo) -> str:
    """The image processor's settings as JSON, or "" if there are none.

    Newer checkpoints have them inside the whole processor's config, and that wins.
    """
    found = _config(repo, _WHOLE).get("image_processor") or _config(repo, _OF_IMAGES)
    found.pop("processor_class", None)
    return json.dumps(found, sort_keys=True) if found else ""


def stored_template(repo: Repo) -> str | None:
    """Some checkpoints give their processor a chat template that the tokenizer lacks."""
    found = (_config(repo, name).get("chat_template") for name in ("chat_template.json", _WHOLE))
    return next((each for each in found if each and isinstance(each, str)), None)


def stored_class(repo: Repo) -> str:
    files = (_WHOLE, _OF_IMAGES, "tokenizer_config.json")
    return next(filter(None, (_config(repo, name).get("processor_class") for name in files)), "")


def files_to_save(repo: Repo, settings: str = "") -> dict[str, bytes]:
    """The configs, with those image settings and without any chat template, and their code."""
    from transformers.dynamic_module_utils import get_relative_imports

    files, modules = {}, []
    changed = json.loads(settings) if settings and settings != stored_settings(repo) else {}
    for path in filter(None, map(repo.file, _SAVED)):
        stored = _read(path)
        config = {key: value for key, value in stored.items() if key != "chat_template"}
        if changed and "image_processor" in config:
            config["image_processor"] = changed
        elif changed and path.name == _OF_IMAGES:
            config = {key: config[key] for key in config.keys() & {"processor_class"}} | changed
        files[path.name] = path.read_bytes() if config == stored else _dumped(config)
        modules += re.findall(r'"(\w+)\.\w+"', json.dumps(config.get("auto_map")))
    for module in modules:  # this list grows by what each imports
        if f"{module}.py" not in files and (code := repo.file(f"{module}.py")):
            files[code.name] = code.read_bytes()
            modules += get_relative_imports(code)
    return files


def _config(repo: Repo, name: str) -> dict[str, Any]:
    return _read(path) if (path := repo.file(name)) else {}


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()).items())
    except (ValueError, AttributeError):
        raise UserError(f"{path} is not a JSON object. Repair it, or remove it.") from None


def _dumped(config: dict[str, Any]) -> bytes:
    return json.dumps(config, indent=2).encode()
