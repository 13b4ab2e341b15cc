"""Whether a run or a sweep can use its folder without harm to its inputs or the user's files."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.data.sources.files import DataFile
from raytune_llm.errors import UserError
from raytune_llm.models.origin import MARKS_OF_A_MODEL, ORIGIN_FILE, RESULTS_FILE, RUN_FILE
from raytune_llm.storage.location import Location, open_filesystem
from raytune_llm.storage.lock import LOCK_FILE
from raytune_llm.storage.manifest import Manifest
from raytune_llm.training.job import Job
from raytune_llm.training.run_folder import (
    CARD_FILE,
    CHECKPOINT,
    COMPLETIONS,
    EVAL_FILE,
    PREDICT_FILE,
    PREDICTIONS_FILE,
    RAY_LOG,
    ROLLOUT_ADAPTERS,
    TENSORBOARD,
    TRAIN_FILE,
    TRAINER_LOG,
    WRITTEN_FILE,
    Record,
    RunFolder,
)

_OF_ANY_MODEL = (
    *(ORIGIN_FILE, "adapter_config.json"),  # with that one, a whole model would load as an adapter
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)
_OF_A_WHOLE_MODEL = ("config.json", "model.safetensors", "model.safetensors.index.json")


def check_folder(job: Job, folder: RunFolder, stored: Record | None) -> None:
    """Raise if the run would replace a file that is not ours, an input, or a trained model."""
    if stored and stored["config"]["do_train"] and not job.config.evaluation.do_train:
        _refuse_replacing_training(folder)
    refuse_losing_inputs(job, {"": folder.manifest})
    names = list(_needed_names(job))
    if stored:  # its contents show that it is ours, even if it was edited
        (folder.location / RUN_FILE).refuse_link()
    else:
        names.append(RUN_FILE)
    if not (stored or (folder.location / WRITTEN_FILE).exists()):  # it may be someone else's model
        names += [CARD_FILE, *MARKS_OF_A_MODEL]
        names += filter(CHECKPOINT.fullmatch, folder.location.names())
    if in_the_way := folder.manifest.foreign(names):
        raise UserError(
            f"{folder.location} is not empty, and its {in_the_way[0]} is not one that raytune-llm "
            "wrote. Move it away, or choose another `output_dir`."
        )
    (folder.location / ROLLOUT_ADAPTERS).refuse_link()
    if "tensorboard" in job.config.reports.trackers:
        (folder.location / TENSORBOARD).refuse_link()
        if stored:
            (folder.location / TENSORBOARD / stored["run_id"]).refuse_link()


def holds_work(folder: RunFolder) -> bool:
    """Whether the folder has more in it than a run leaves that fails before its first step."""
    leftovers = {RAY_LOG, LOCK_FILE, WRITTEN_FILE, TENSORBOARD, RUN_FILE}
    return not leftovers.issuperset(folder.location.contents())


def refuse_losing_inputs(
    job: Job, manifests: Mapping[str, Manifest], also: Iterable[str] = ()
) -> None:
    """No model may lie in `output_dir`, and no other input be a file that we would delete.

    `manifests` are keyed by their folder's path prefix in `output_dir`. `also` names more inputs.
    """
    names = [*also, *(function.origin for function in job.functions.values())]
    names += [job.config.chat.template or "", job.config.cluster.deepspeed]
    for model in chain(*job.models.values()):
        for repo in (model.base, *(adapter.repo for adapter in model.adapters)):
            if repo.hub == "uri" or Path(repo.name).is_absolute():
                if job.folder.holds(place := Location(repo.name)):
                    raise _holds_input(place)
                names += [str(place / name) for name in place.names() if (place / name).is_link]
    parts = (part for split in job.sources.values() for each in split for part in each.parts)
    files = [(part.filesystem, part.path) for part in parts if isinstance(part, DataFile)]
    files += [open_filesystem(name) for name in names if "://" not in name and "\0" not in name]
    inputs = tuple(f"{name}/" for file in files if (name := job.folder.name_of(*file)))
    for prefix, manifest in manifests.items() if inputs else ():
        if lost := manifest.ours(n for n in manifest.names() if f"{prefix}{n}/".startswith(inputs)):
            raise _holds_input(manifest.folder / lost[0])


def _holds_input(place: Location) -> UserError:
    return UserError(f"`output_dir` holds {place}, which this run reads. Choose another.")


def _refuse_replacing_training(folder: RunFolder) -> None:
    is_finished, last = (folder.location / RESULTS_FILE).exists(), folder.last_checkpoint()
    if model := folder.location if is_finished else last and last.location:
        raise UserError(
            f"{folder.location} holds a trained model, and this run only evaluates. Choose another "
            f"`output_dir`, and to evaluate that model, set `model_name_or_path` to {model}."
        )
    if holds_work(folder):
        raise UserError(
            f"{folder.location} holds a training run, and this run only evaluates. Choose another "
            "`output_dir`."
        )


def _needed_names(job: Job) -> Iterator[str]:
    """The outputs that programs look for by name. A model card or a plot can take another."""
    config, evaluation = job.config, job.config.evaluation
    yield from (TRAINER_LOG, RESULTS_FILE)
    if evaluation.do_train:
        yield from (TRAIN_FILE, *_OF_ANY_MODEL)
        yield from (
            ["adapter_model.safetensors"] if config.tuning.makes_adapter else _OF_A_WHOLE_MODEL
        )
    if evaluation.has_rows:
        yield EVAL_FILE
    if evaluation.do_predict or config.predicts_text:
        yield from (PREDICTIONS_FILE, PREDICT_FILE)
    if isinstance(config, OnlineConfig) and config.rollout.log_completions:
        yield COMPLETIONS
