"""The fewest keys that make a config, for tests that load no model."""

from raytune_llm.config.inputs import read_arguments, read_file
from raytune_llm.config.load import load_train_config

REQUIRED = {"model_name_or_path": "m", "dataset": __file__, "output_dir": "/out"}
PPO = {"stage": "ppo", "reward_model": "r"}


def from_flags(*arguments):
    path, flags = read_arguments(arguments)
    return load_train_config(REQUIRED, read_file(path) if path else {}, flags)
