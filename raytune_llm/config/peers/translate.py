"""Translating layers of keys, ours or a peer's, into one set of our keys. Each change is logged.

The layers are merged under our names (`layers`, `renames`), the rules below run in order, and any
key that is left over is ignored (`ignored`) or refused (`refused`).
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from raytune_llm.config.inputs import Keys
from raytune_llm.config.option import options_of
from raytune_llm.config.peers import model_rules, row_rules, run_rules, stage_rules, trl_rules
from raytune_llm.config.peers.ignored import IGNORED, IGNORED_OUTSIDE_TRAINING
from raytune_llm.config.peers.layers import PEER_ONLY_KEYS, TRAINING_KEYS, merge_layers
from raytune_llm.config.peers.model_rules import use_own_template
from raytune_llm.config.peers.plugins import name_plugin_rewards
from raytune_llm.config.peers.refused import REFUSED, Refusal, by_key
from raytune_llm.config.peers.renames import RENAMES, SWITCHES, VALUES
from raytune_llm.config.peers.run_rules import report_differing_defaults
from raytune_llm.config.peers.state import Translation, as_written
from raytune_llm.config.peers.values import plain
from raytune_llm.config.peers.verl import translate_verl
from raytune_llm.config.stages import STAGES
from raytune_llm.config.syntax import shown_key
from raytune_llm.config.typos import intended

Layers = Iterable[Mapping[str, Any]]
_Rule = Callable[[Translation], None]

_ALWAYS: list[_Rule] = [
    use_own_template,
    model_rules.choose_hub,
    trl_rules.choose_precision,
    model_rules.load_full_checkpoint,
    row_rules.refuse_remote_registry,
    row_rules.translate_sample_counts,
    row_rules.invert_columns,
]
_IN_TRAINING: list[_Rule] = [
    translate_verl,
    trl_rules.check_sft_loss,
    stage_rules.leave_out_other_stages,
    trl_rules.choose_trained_tokens,
    trl_rules.name_text_column,
    trl_rules.evaluate_on_test_split,
    trl_rules.train_regardless,
    trl_rules.order_rows,
    trl_rules.leave_sigmoid_unsmoothed,
    trl_rules.choose_advantages,
    trl_rules.place_vllm,
    trl_rules.report_longer_steps,
    stage_rules.ignore_reward_architecture,
    stage_rules.divide_rollout,
    stage_rules.sample_without_peers_server,
    name_plugin_rewards,
    model_rules.choose_tuner,
    model_rules.replace_example_zero_file,
    row_rules.mix_datasets,
    row_rules.translate_neat_packing,
    row_rules.leave_prompts_unpacked,
    run_rules.add_swanlab,
    run_rules.schedule_evaluation,
]
# A sweep holds out rows by itself, and each of its trials may set other keys.
_IN_ONE_RUN: list[_Rule] = [
    run_rules.count_workers,
    run_rules.allow_for_no_held_out_rows,
    stage_rules.turn_loss_into_stage,
    report_differing_defaults,
]
_OUTSIDE_TRAINING: list[_Rule] = [model_rules.upload_export, model_rules.refuse_scoring_stage]


def for_training(layers: Layers, *, is_one_run: bool) -> Keys:
    """`is_one_run` is false for the base config of a sweep."""
    layers = list(layers)
    stage = stage_rules.named_stage(layers)
    rules = _ALWAYS + _IN_TRAINING + (_IN_ONE_RUN if is_one_run else [])
    return _translate(Translation(options_of(STAGES[stage]), stage), layers, rules, IGNORED)


def for_command(config: type, layers: Layers) -> Keys:
    state = Translation(options_of(config), None)
    return _translate(
        state, layers, _ALWAYS + _OUTSIDE_TRAINING, IGNORED | IGNORED_OUTSIDE_TRAINING
    )


def _translate(
    state: Translation, layers: Layers, rules: list[_Rule], ignored: dict[str, str]
) -> Keys:
    merge_layers(state, layers)
    for key, table in VALUES.items():
        if key in state.keys and (value := plain(state.keys[key])) in table:
            state.put(key, table[value], as_written(state.keys[key]))
    for rule in rules:
        rule(state)

    refusals = by_key(REFUSED, state.stage)
    for key in [key for key in state.keys if key not in state.own]:
        if key in ignored:
            state.drop(key, ignored[key])
        elif key in refusals:
            state.apply_refusal(key, refusals[key])
        elif key not in TRAINING_KEYS | PEER_ONLY_KEYS:
            _refuse_typo_of_peers_key(state, shown_key(key), ignored, refusals)
    return state.finish()


def _refuse_typo_of_peers_key(
    state: Translation, key: str, ignored: dict[str, str], refusals: dict[str, Refusal]
) -> None:
    """Any other unknown key is left to `parse`."""
    if intended(key, state.own) or not (meant := intended(key, PEER_ONLY_KEYS)):
        return
    fate = ""
    if renamed := RENAMES.get(meant) or SWITCHES.get(meant):
        fate = f" It sets `{renamed.ours}` here."
    elif meant in ignored:
        fate = f" It has no effect, because {ignored[meant]}."
    elif meant in refusals:
        fate = f" {refusals[meant].advice}"
    state.errors.append(f"Unknown option `{key}`. Did you mean `{meant}`?{fate}")
