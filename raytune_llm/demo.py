"""`raytune-llm demo`: the three stages in a row, with the model's responses along the way.

SFT teaches a one-line format, from reviews that are half positive and half negative. The reward
model learns to prefer the positive ones, and PPO makes the model write those.
"""

import logging
import shlex
import textwrap

import yaml

from raytune_llm import examples
from raytune_llm.api import run_config
from raytune_llm.config.inputs import Keys
from raytune_llm.config.load import load_train_config
from raytune_llm.config.paths import new_run_folder
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.console import divert_output
from raytune_llm.errors import without_secrets
from raytune_llm.storage.location import Location
from raytune_llm.storage.manifest import Manifest

log = logging.getLogger(__name__)

# None of these is in the training data.
_QUESTIONS = [
    "How was the ferry crossing?",
    "What did you think of the new library?",
    "How was your dentist appointment?",
    "What did you think of the school play?",
    "How was the street market?",
    "What did you think of the dumplings?",
]


def run_demo(flags: Keys) -> None:
    root = Location.of(str(flags.pop("output_dir", None) or new_run_folder("demo")))
    sft_folder, rm_folder, ppo_folder = (str(root / name) for name in ("sft", "rm", "ppo"))
    for folder in (sft_folder, rm_folder, ppo_folder):
        Location(folder).refuse_link()
    chain = {"model_name_or_path": sft_folder}
    sft = _stage("sft", flags, output_dir=sft_folder)
    rm = _stage("rm", flags, output_dir=rm_folder, **chain)
    ppo = _stage("ppo", flags, output_dir=ppo_folder, reward_model=rm_folder, **chain)

    from raytune_llm.cluster.connect import connected
    from raytune_llm.training.run_folder import RAY_LOG

    with (root / RAY_LOG).as_log() as file, divert_output(file), connected(dashboard=True):
        responses = {"before": _responses(sft.model.model_name_or_path, sft)}
        for number, config in enumerate((sft, rm, ppo), 1):
            log.info("\n== %d of 3: %s", number, config.stage)
            run_config(config)
        responses |= {
            "after SFT": _responses(sft_folder, sft),
            "after PPO": _responses(ppo_folder, sft),
        }

    for index, question in enumerate(_QUESTIONS):
        log.info("\n%s", question)
        for moment, texts in responses.items():
            log.info(
                "  %-10s %s", f"{moment}:", textwrap.shorten(texts[index], 110, placeholder="...")
            )
    served = without_secrets({"model_name_or_path": ppo_folder, "reward_model": rm_folder})
    if (root / examples.SERVE_FILE).read() != (config_text := yaml.safe_dump(served).encode()):
        Manifest(root, ".written-by-demo.json").write(examples.SERVE_FILE, config_text)
    words = shlex.join(f"--{key}={value}" for key, value in served.items())
    log.info("\nTo serve the result: raytune-llm serve %s", words)


def _stage(name: str, flags: Keys, **fixed: str) -> TrainConfig:
    return load_train_config(examples.read_example(f"demo_{name}"), flags, fixed, {"stage": name})


def _responses(name: str, config: TrainConfig) -> list[str]:
    from raytune_llm.chat import ChatModel

    keys = vars(config.model) | vars(config.chat) | {"model_name_or_path": name}
    model = ChatModel(**keys, max_new_tokens=32, temperature=0.7, kv_cache_tokens=1024)
    return [model.chat(text, seed=seed)[0].response_text for seed, text in enumerate(_QUESTIONS)]
