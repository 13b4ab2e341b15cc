"""A stand-in for the part of vLLM 0.36 that we call, on plain transformers.

The tests that use it also run on the real package where that is installed, which keeps it true.
"""

import sys
import threading
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace as Names

import llguidance.hf
import peft
import safetensors.torch
import torch
import transformers

from tests.support.families import load_family


class ValidationError(Exception):
    pass


class Core:
    """As `SyncMPClient`: the engine's process."""

    is_dead = False

    def ensure_alive(self):
        if self.is_dead:
            raise Exception("EngineCore encountered an issue.")

    def shutdown(self):
        self.is_dead = True


class Engine:
    """As `LLMEngine`, with outputs as deltas, and with our extension in its worker."""

    def __init__(self, arguments):
        assert arguments.logprobs_mode == "raw_logprobs"
        self.arguments, self.engine_core, self.requests = arguments, Core(), {}
        self.models = {None: load_family(arguments.model)}
        config = self.models[None].config.get_text_config()
        limit = arguments.max_model_len
        self.model_config = Names(
            max_model_len=config.max_position_embeddings if limit == -1 else limit,
            get_vocab_size=lambda: config.vocab_size,
        )
        self.temperature, self.update, self.asleep = 1.0, None, set()
        self.running = threading.Event()  # cleared, it is as a process that is stopped
        self.running.set()

    def add_lora(self, request):
        assert "weights" not in self.asleep
        assert self.arguments.enable_lora and request.lora_int_id not in self.models
        model = peft.PeftModel.from_pretrained(load_family(self.arguments.model), request.lora_path)
        assert model.peft_config["default"].r <= self.arguments.max_lora_rank
        self.models[request.lora_int_id] = model

    def remove_lora(self, lora_id):
        self.models[lora_id] = None

    def collective_rpc(self, method, args):
        assert "weights" not in self.asleep
        getattr(self, f"_{method}")(*args)

    def _set_temperature(self, temperature):
        self.temperature = temperature

    def _start_weight_update(self):
        assert self.arguments.weight_transfer_config and self.update is None
        self.update = {}

    def _update_weights(self, info):
        self.update |= safetensors.torch.load(info["packed"])

    def _finish_weight_update(self):
        """Takes the checkpoint's own names, and wants all of the language model's."""
        update, self.update = self.update, None
        stored = safetensors.torch.load_file(Path(self.arguments.model, "model.safetensors"))
        towers = {name for name in stored if "vis" in name or "multi_modal" in name}
        if update.keys() != stored.keys() - towers:
            raise Exception("direct reload: the update did not load every parameter")
        model = self.models[None]
        self.models[None] = type(model).from_pretrained(
            None, config=model.config, state_dict=stored | update, dtype=torch.float32
        )

    def sleep(self, level):
        assert self.arguments.enable_sleep_mode and not (self.requests or self.asleep)
        self.asleep = {"scheduling", "weights", "kv_cache"} if level else {"scheduling"}
        for model in filter(None, self.models.values()) if level == 2 else ():
            for weight in model.parameters():
                weight.data.fill_(torch.nan)

    def release_kv_cache_memory(self):
        assert self.asleep == {"scheduling"}
        self.asleep.add("kv_cache")

    def wake_up(self, tags=None):
        self.asleep -= set(tags or self.asleep)

    def add_request(self, request_id, prompt, params, lora_request):
        assert isinstance(request_id, str) and params.max_tokens >= 1
        model = self.models[lora_request and lora_request.lora_int_id]
        self.requests[request_id] = self._outputs(request_id, model, prompt, params)

    def abort_request(self, request_ids):
        for id in request_ids:
            self.requests.pop(id, None)

    def step(self):
        assert not self.asleep
        self.running.wait()
        return [next(outputs) for outputs in self.requests.values()]

    def _matcher(self, grammar):
        """As vLLM's backend `guidance` makes one."""
        assert not self.arguments.skip_tokenizer_init
        assert self.arguments.structured_outputs_config == {"backend": "guidance"}
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.arguments.tokenizer)
        vocabulary = llguidance.hf.from_tokenizer(tokenizer, self.model_config.get_vocab_size())
        return llguidance.LLMatcher(vocabulary, llguidance.grammar_from("grammar", grammar))

    def _outputs(self, request_id, model, prompt, params):
        ids, random = list(prompt["prompt_token_ids"]), torch.Generator()
        random.manual_seed(params.seed or 0)
        matcher = params.structured_outputs and self._matcher(params.structured_outputs.grammar)
        for count in range(params.max_tokens):
            with torch.no_grad():
                logits = model(input_ids=torch.tensor([ids])).logits[0]
            scored = None
            if params.prompt_logprobs is not None and not count:
                pairs = zip(logits.log_softmax(-1), ids[1:], strict=False)
                scored = [None, *(_table(*at, params.prompt_logprobs) for at in pairs)]
            last = logits[-1] / self.temperature
            allowed = torch.tensor(list(matcher.compute_logit_bias())) if matcher else torch.ones(1)
            masked = last.masked_fill(allowed == 0, -torch.inf)
            ids.append(_sample(_allowed(masked, params, ids[len(ids) - count :]), params, random))
            if matcher:
                matcher.consume_token(ids[-1])
            logprobs = [_table(last.log_softmax(-1), ids[-1], params.logprobs)]
            new = Names(token_ids=ids[-1:], logprobs=logprobs, finish_reason=None)
            yield Names(
                request_id=request_id, outputs=[new], prompt_logprobs=scored, num_cached_tokens=0
            )


def _allowed(logits, params, written):
    words = params._bad_words_token_ids or []
    banned = [word[-1] for word in words if written[len(written) - len(word) + 1 :] == word[:-1]]
    banned += params.stop_token_ids * (len(written) < params.min_tokens)
    return logits.index_fill(0, torch.tensor(banned, dtype=torch.long), -torch.inf)


def _sample(logits, params, random):
    if not params.temperature or logits.isnan().any():
        return int(logits.argmax())
    top = (logits / params.temperature).topk(params.top_k or len(logits))
    chances = top.values.softmax(-1)
    chances[chances.cumsum(0) - chances >= params.top_p] = 0
    return int(top.indices[torch.multinomial(chances, 1, generator=random)])


def _table(row, chosen, count):
    order = row.argsort(descending=True).tolist()
    return {
        id: Names(logprob=row[id].item(), rank=order.index(id) + 1)
        for id in [chosen, *order[:count]]
    }


def _sampling_params(**keys):
    if keys["temperature"] > 2:
        raise ValidationError(f"temperature must be in [0, 2], got {keys['temperature']}.")
    return Names(**keys)


def install(monkeypatch):
    vllm = Names(
        __spec__=ModuleSpec("vllm", None),
        LLMEngine=Names(from_engine_args=Engine),
        EngineArgs=Names,
        StructuredOutputsParams=Names,
        SamplingParams=_sampling_params,
        RequestOutputKind=Names(DELTA=1),
        LoRARequest=lambda _, id, path: Names(lora_int_id=id, lora_path=path),
        tokens_input=lambda ids, cache_salt: {"prompt_token_ids": ids},
        VLLMValidationError=ValidationError,
    )
    for name in ("", ".inputs", ".lora.request", ".sampling_params", ".exceptions"):
        monkeypatch.setitem(sys.modules, f"vllm{name}", vllm)
