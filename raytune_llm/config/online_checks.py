"""Keys of the online stages that contradict each other, or that others leave without effect."""

import logging
from collections import Counter

from raytune_llm.config.grpo import LOSS_KEYS
from raytune_llm.config.model_checks import check_sampler
from raytune_llm.config.online_stages import GkdConfig, GrpoConfig, OnlineConfig, PpoConfig
from raytune_llm.config.option import Unused, changed, is_url
from raytune_llm.config.reward_checks import check_rewards, refuse_password
from raytune_llm.errors import UserError

log = logging.getLogger(__name__)


def check_online(config: OnlineConfig) -> Unused:
    unused = check_sampler(config.sampler)
    for check in (_sampling, _servers, _turns, _rewards, _teacher):
        unused |= check(config)
    if isinstance(config, GrpoConfig):
        unused |= _groups(config) | _grpo(config)
    if isinstance(config, GkdConfig):
        unused |= _gkd(config)
    if isinstance(config, PpoConfig):
        _check_ppo(config)
    return unused


def _sampling(config: OnlineConfig) -> Unused:
    rollout = config.rollout
    unused: Unused = {}
    if not rollout.async_generate:
        keys = changed(rollout, "max_staleness", "staleness_")
        unused |= dict.fromkeys(keys, "`async_generate` is off")
    elif config.sampler.cuda_graphs and "policy" in set(config.roles) - config.deployed.keys():
        raise UserError(
            "With `async_generate` and a policy inside the workers, training could break the "
            "capture of `cuda_graphs`. Drop one of them, or deploy the policy."
        )
    if not rollout.log_completions:
        unused |= dict.fromkeys(changed(rollout, "num_sample_"), "`log_completions` is off")
    return unused


def _servers(config: OnlineConfig) -> Unused:
    servers, url = config.servers, config.servers.rollout_url
    if servers.use_vllm != bool(servers.vllm_mode):
        raise UserError("`use_vllm` and `vllm_mode` (server or colocate) go together. Set both.")
    urls = [route.url for route in config.teacher.routes]
    urls += filter(is_url, [*config.rewards.reward_model, url or ""])
    for each in urls:
        refuse_password(each)
    unused = {} if urls else dict.fromkeys(changed(servers, "server_"), "no server is named")
    if servers.vllm_mode != "server":
        return unused | dict.fromkeys(changed(servers, "vllm_server"), "`vllm_mode` is not server")

    if not (url and is_url(url)):
        raise UserError(
            "`vllm_mode: server` needs `vllm_server_host`, or a `vllm_server_base_url` such as "
            "http://127.0.0.1:8000."
        )
    tuning = config.tuning
    if (
        tuning.finetuning_type != "lora"
        or any((tuning.use_dora, tuning.additional_target, tuning.add_tokens))
        or tuning.init_lora_weights in ("pissa", "olora")
    ):
        raise UserError(
            "A stock server can only be sent a plain LoRA that leaves the base as it is. For other "
            "tuning, leave `use_vllm` out; `infer_backend: vllm` still samples with vLLM."
        )
    return unused | dict.fromkeys(changed(config.sampler), "the server samples")


def _turns(config: OnlineConfig) -> Unused:
    turns = config.turns
    if not turns.multi_turn_scheduler:
        return dict.fromkeys(changed(turns), "`multi_turn_scheduler` is not set")
    if ":" not in turns.multi_turn_scheduler:
        raise UserError("Give `multi_turn_scheduler` as file.py:function, or module:function.")
    if not turns.max_turns:
        raise UserError("`multi_turn_scheduler` needs `max_turns`.")
    return {}


def _rewards(config: OnlineConfig) -> Unused:
    has_scheduler = bool(config.turns.multi_turn_scheduler)
    return check_rewards(config.rewards, config.most_sampled, has_scheduler)


def _teacher(config: OnlineConfig) -> Unused:
    teacher, routes = config.teacher, config.teacher.routes
    if teacher.teacher_model and routes:
        raise UserError("`teacher_model` and `teacher_model_server` exclude each other. Keep one.")
    unused: Unused = {}
    if len(routes) > 1:
        tags = Counter(tag for route in routes for tag in set(route.tags))
        if not all(route.tags for route in routes) or max(tags.values()) > 1:
            raise UserError("Each of several teacher servers needs `tags` that no other has.")
    else:
        unused |= dict.fromkeys(changed(teacher, "teacher_tag"), "one teacher takes all rows")
    if teacher.teacher_adapters and not teacher.teacher_model:
        raise UserError("`teacher_adapters` needs `teacher_model`, the model that they go on.")
    if not teacher.teacher_model:
        unused |= dict.fromkeys(changed(teacher, "teacher_model_rev"), "`teacher_model` is not set")
    return unused


def _check_ppo(config: PpoConfig) -> None:
    if not config.rewards.count:
        raise UserError("ppo needs `reward_model` or `reward_funcs`.")
    if config.ppo.critic == "reward_model" and not config.rewards.loaded_models:
        raise UserError("`critic: reward_model` needs a `reward_model` that is not a URL.")
    if config.ppo.ppo_target and not config.ppo.kl_coef:
        raise UserError("`ppo_target` scales `kl_coef`, which must then start above 0.")


def _groups(config: GrpoConfig) -> Unused:
    groups, has_rewards = config.groups, bool(config.rewards.count)
    if not (has_rewards or config.teacher.is_given):
        raise UserError("grpo needs `reward_funcs`, `reward_model` or a teacher.")
    if has_rewards and groups.num_generations == 1:
        raise UserError("grpo compares a prompt's answers. Set `num_generations` to 2 or more.")
    if groups.generation_batch_size and groups.steps_per_generation:
        raise UserError(
            "`generation_batch_size` and `steps_per_generation` say the same. Keep one."
        )
    if not has_rewards and (groups.dynamic_sample or config.grpo.scaling == "gdpo"):
        raise UserError("`dynamic_sample` and `scale_rewards: gdpo` need rewards.")
    if config.length.truncation_strategy == "right":
        raise UserError(
            "grpo must keep a prompt's end. Set `truncation_strategy` to left or delete."
        )
    if groups.dynamic_sample:
        return {}
    return dict.fromkeys(changed(groups, "max_resample_"), "`dynamic_sample` is off")


def _grpo(config: GrpoConfig) -> Unused:
    settings, loss = config.grpo, config.grpo.loss_type
    masks = settings.off_policy_sequence_mask_delta is not None
    if config.teacher.is_given and (loss in ("real", "fipo") or masks):
        raise UserError(
            "A teacher gives each token its own advantage, which real, fipo and "
            "`off_policy_sequence_mask_delta` cannot use."
        )
    if settings.scaling == "gdpo" and (
        settings.advantage_estimator != "grpo" or settings.has_kl_in_reward
    ):
        raise UserError("gdpo replaces `advantage_estimator` and `kl_in_reward`. Leave them out.")
    if loss == "cispo" and settings.upper_epsilon <= 1:
        log.warning("In cispo, `epsilon_high` is the ratio's cap itself. Set it above 1.")
    if config.teacher.routes and config.rollout.temperature != 1:
        log.warning("A teacher server scores at temperature 1. Set `temperature: 1` to match it.")

    read = set(changed(settings, *LOSS_KEYS[loss]))
    given = {key for prefixes in LOSS_KEYS.values() for key in changed(settings, *prefixes)}
    if loss == "real" and settings.scale_rewards not in (None, "none"):
        given.add("scale_rewards")
    unused = dict.fromkeys(sorted(given - read), f"`loss_type` is {loss}")
    if not config.teacher.is_given:
        unused |= dict.fromkeys(changed(settings, "teacher_"), "there is no teacher")
    if not settings.beta:
        unused |= dict.fromkeys(changed(config.ref) + changed(settings, "kl_in_"), "`beta` is 0")
    return unused


def _gkd(config: GkdConfig) -> Unused:
    settings = config.gkd
    if config.teacher.routes and not settings.gkd_logits_topk:
        raise UserError("A teacher server gives only its likeliest tokens. Set `gkd_logits_topk`.")
    if settings.gkd_logits_topk == 1:
        raise UserError("Over one token the divergence is always 0. Raise `gkd_logits_topk`.")
    if settings.seq_kd and not config.teacher.is_given:
        raise UserError("`seq_kd` needs `teacher_model` or `teacher_model_server`.")
    unused = dict.fromkeys(changed(config.rollout, "staleness_"), "gkd needs no correction")
    if not settings.reads_answers:
        unused |= dict.fromkeys(changed(settings, "sft_"), "no step trains on the rows' answers")
    if settings.lmbda == 1:
        unused |= dict.fromkeys(changed(settings, "seq_kd"), "`lmbda` is 1")
    if not config.samples:
        keys = changed(config.rollout, "async_") + changed(config.servers, "use_vllm")
        unused |= dict.fromkeys(keys, "`lmbda` is 0")
    return unused
