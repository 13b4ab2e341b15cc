"""A sweep's checked settings, and the training config of each of its trials."""

from dataclasses import asdict, dataclass, fields, replace

from raytune_llm.config.cluster import Deployment, DeploymentSettings
from raytune_llm.config.inputs import Keys, merge
from raytune_llm.config.load import load_train_config
from raytune_llm.config.objects import is_object
from raytune_llm.config.option import options_of
from raytune_llm.config.parse import as_list
from raytune_llm.config.paths import new_run_folder
from raytune_llm.config.sweep import SweepSettings
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.console import only_new_warnings
from raytune_llm.errors import UserError
from raytune_llm.search.metric import choose_metric
from raytune_llm.search.sampler import PointSampler
from raytune_llm.search.space import Space, default_space
from raytune_llm.search.state import SweepState, Trial
from raytune_llm.storage.location import Location
from raytune_llm.training.folder_checks import refuse_losing_inputs
from raytune_llm.training.job import Job, prepare_job
from raytune_llm.training.resuming import fingerprints
from raytune_llm.training.run_folder import as_stored
from raytune_llm.user_code import UserFunction

_HELD_OUT_FRACTION, MAX_HELD_OUT = 0.1, 500
_SEARCH_KEYS = ("seed", "search", "scheduler", "grace_period", "reduction_factor")
_FROZEN_ROLES = ("reward", "reference", "teacher")
# Config sections and key prefixes that no frozen model depends on, so trials can share those.
_TRAINER_SECTIONS = ("optimizer", "batch", "run", "order", "forward", "evaluation")
_LOSS_SECTIONS = ("sft", "pair", "kto", "ppo", "grpo", "groups")
_TRAINER_KEY_PREFIXES = ("lora_", "use_rslora", "use_dora", "lmbda", "beta", "sft_alpha")


@dataclass
class Sweep:
    keys: Keys  # the user's keys, with the defaults that the sweep sets for all trials
    settings: SweepSettings
    space: Space
    job: Job  # of the base config, before any point is applied
    sampler: PointSampler
    state: SweepState
    chose_held_out: bool  # the user gave no evaluation rows, so the sweep set `val_size`
    logged_warnings: set[str]  # already logged; each trial would repeat them

    @classmethod
    def prepare(
        cls, keys: Keys, settings: SweepSettings, space: Space, config_file: str = ""
    ) -> "Sweep":
        keys = keys | {"output_dir": keys.get("output_dir") or new_run_folder("sweep")}
        has_rows = any(_is_on(keys.get(k)) or k in space for k in ("val_size", "eval_dataset"))
        if not has_rows:
            keys["val_size"] = MAX_HELD_OUT if _is_on(keys.get("streaming")) else _HELD_OUT_FRACTION
        if not _is_on(keys.get("num_workers")):
            keys["num_workers"] = keys.get("sequence_parallel_size", 1)
        with only_new_warnings(logged_warnings := set[str]()):
            job = _base_job(keys, space)
        config = job.config
        _check_config(config)
        is_continued = job.model.continues_adapter(config.tuning)
        space = space or default_space(config, makes_new_adapter=not is_continued)
        if is_continued and (idle := [key for key in space if key.startswith("lora_")]):
            raise UserError(
                f"`{idle[0]}` cannot vary, because {job.model.name} is continued with its own "
                "settings. Set `create_new_adapter`."
            )
        metric = choose_metric(settings, config, space)
        sampler = PointSampler(space, settings)
        identity = {k: v for k, v in config.flat().items() if k not in space} | {
            "sweep.space": {key: asdict(each) for key, each in space.items()},
            "sweep.metric": metric,
            **{f"sweep.{key}": getattr(settings, key) for key in _SEARCH_KEYS},
            "the workers of a trial": config.cluster.num_workers,  # they set its batch size
            "the models' weights": fingerprints(job),
            "the functions' code": {name: each.digest for name, each in job.functions.items()},
            "the code of the space's objects": _object_digests(space),
        }
        state = SweepState(job.folder, metric, identity, space)
        records = {f"{name}/": each.manifest for name, each in state.run_folders().items()}
        refuse_losing_inputs(job, records | {"": state.manifest}, [config_file, *_texts(space)])
        return cls(keys, settings, space, job, sampler, state, not has_rows, logged_warnings)

    @property
    def folder(self) -> Location:
        return self.state.folder

    @property
    def uses_asha(self) -> bool:
        default = "none" if self.sampler.search == "grid" else "asha"
        return (self.settings.scheduler or default) == "asha"

    @property
    def shared_roles(self) -> list[str]:
        """The frozen models that all trials call, unless the space would make them differ."""
        config = self.job.config
        sections = (getattr(config, n, None) for n in _TRAINER_SECTIONS + _LOSS_SECTIONS)
        independent = {option.name for section in sections if section for option in fields(section)}
        roots = (key.partition(".")[0] for key in self.space)
        if all(key in independent or key.startswith(_TRAINER_KEY_PREFIXES) for key in roots):
            return [role for role in config.deployed if role in _FROZEN_ROLES]
        return []

    def keys_of(self, trial: Trial) -> Keys:
        """The keys with which `train` reproduces a trial, without secrets: best.yaml."""
        options = options_of(self.job.config)
        keys = merge(self.keys, trial.point, trial.settled)
        left_out = {
            "output_dir",
            "overwrite_output_dir",
            *(k for k in options if not options[k].repr),
        }
        plain = {key: value for key, value in keys.items() if key not in left_out}
        with only_new_warnings(self.logged_warnings):
            typed = self.config_of(trial).flat()  # files and flags give only text
        plain |= {
            key: typed[key]
            for key in plain
            if isinstance(plain[key], str) and isinstance(typed.get(key), int | float)
        }
        return as_stored(plain)

    def config_of(self, trial: Trial) -> TrainConfig:
        # Overwrite, since its folder may hold the user's files. An interrupted trial still resumes.
        own = {"output_dir": self.state.folder_of(trial).name, "overwrite_output_dir": True}
        return self._with_local_roles(load_train_config(self.keys, trial.point, own))

    def base_config(self) -> TrainConfig:
        return self._with_local_roles(self.job.config)

    def _with_local_roles(self, config: TrainConfig) -> TrainConfig:
        """Runs unshared roles inside the workers, which starts far faster than Serve replicas."""
        if not hasattr(config, "serving"):
            return config
        unshared = (role for role in vars(config.deployments) if role not in self.shared_roles)
        roles = replace(config.deployments, **dict.fromkeys(unshared, Deployment(local=True)))
        return replace(config, serving=DeploymentSettings(deployments=roles))  # type: ignore[call-arg]


def _is_on(value: object) -> bool:
    """Whether a key is set. It has not been parsed yet, so it may be text such as "0"."""
    return bool(value) and str(value).lower() not in ("0", "0.0", "~", "null", "false", "no", "off")


def _texts(space: Space) -> list[str]:
    """The space's values as text: any of them may name a model or a file."""
    values = (as_list(value) for each in space.values() for value in each.values)
    return [str(item) for value in values if isinstance(value, list) for item in value]


def _object_digests(space: Space) -> dict[str, str]:
    """Of its callables. Their names, such as `lambda_2`, say too little."""
    names = (text for text in _texts(space) if is_object(text) and ":" in text)
    return {name: UserFunction.find(name).digest for name in names}


def _base_job(keys: Keys, space: Space) -> Job:
    """If the keys alone are invalid, adds the space's first values: it may hold a required key."""
    try:
        return prepare_job(load_train_config(keys))
    except UserError as error:
        firsts = {key: each.values[0] for key, each in space.items() if key not in keys}
        try:
            return prepare_job(load_train_config(keys, firsts))
        except UserError:
            raise error from None


def _check_config(config: TrainConfig) -> None:
    if isinstance(config.cluster.num_workers, tuple):
        raise UserError("In a sweep, `num_workers` is one number: the workers of each trial.")
    if config.reports.callbacks:
        raise UserError("A sweep's trials run in other processes. Leave `callbacks` out.")
    if not config.evaluation.do_train:
        raise UserError("A sweep trains, and `do_train` is false.")
