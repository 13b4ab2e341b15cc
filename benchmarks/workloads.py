"""The rows and models of each training workload, as every side reads them."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.resources import files
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.images import length_with_image, save_with_one_tile, with_pictures
from benchmarks.measure import MODEL

ROLES = {"system": "system", "human": "user", "gpt": "assistant"}
LONG_PROMPT = 1000  # tokens
TURNS, TURN_TOKENS = 8, range(60, 125)

Row = dict[str, list[Any]]  # a prompt, and its answers and its `images` if it has any


@dataclass(frozen=True)
class Workload:
    stage: str
    rows: Callable[[Path], Iterator[Row]]  # from the data folder
    rows_per_step: int
    best_micro_batch: int  # of a peer: on a CPU it is fastest with little or no padding
    save_model: Callable[[Path, str], Path] | None = None  # without it, the model is `MODEL`
    limit: int = 512  # tokens in a row
    sampling: dict[str, Any] = field(default_factory=dict)  # keys that every side is given
    turns: int = 1  # trained in each row; a peer gets each as a row of its own
    shows_images: bool = False  # each row gets a picture of its own

    @property
    def batch_size(self) -> int:
        return self.rows_per_step * self.sampling.get("num_generations", 1)

    def read(
        self, data: Path, steps: int, model: str, scratch: Path
    ) -> tuple[list[Row], list[int]]:
        """The first rows that no side would cut or drop, and their tokens: each answer's with its
        prompt's."""
        rows, length = self.rows(data), _length_of_text(model)
        if self.shows_images:
            rows, length = with_pictures(rows, scratch / "pictures"), length_with_image(model)

        def that_fit() -> Iterator[tuple[Row, int]]:
            for row in rows:
                prompt, *answers = (turns for name, turns in row.items() if name != "images")
                lengths = [length(prompt + each) for each in answers]
                are_distinct = all(answers.count(each) == 1 for each in answers)
                if max(lengths, default=0) <= self.limit and are_distinct:
                    yield row, sum(lengths)

        wanted = steps * self.rows_per_step
        if len(kept := list(islice(that_fit(), wanted))) < wanted:
            raise SystemExit(f"There are fewer than {wanted} rows of at most {self.limit} tokens.")
        return [row for row, _ in kept], [tokens for _, tokens in kept]


def _length_of_text(model: str) -> Callable[[list[Any]], int]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return lambda messages: len(tokenizer.apply_chat_template(messages).input_ids)


def as_conversation(row: Row) -> Row:
    return {"messages": row["prompt"] + row["completion"]}


def by_turn(row: Row) -> list[Row]:
    """A row for each answer, after the prompt that serving would give it."""
    messages = as_conversation(row)["messages"]
    ends = (at for at, each in enumerate(messages) if each["role"] == "assistant")
    return [{"prompt": messages[:at], "completion": [messages[at]]} for at in ends]


def long_questions(data: Path) -> Iterator[str]:
    """Each is `LONG_PROMPT` tokens in the chat template, to within a few, and starts otherwise."""
    tokenizer, task = transformers.AutoTokenizer.from_pretrained(MODEL), "\n\nExplain this text."
    frame = tokenizer.apply_chat_template(_asking(task), add_generation_prompt=True).input_ids
    ids, size = tokenizer.encode((data / "wiki_demo.txt").read_text()), LONG_PROMPT - len(frame)
    return (tokenizer.decode(ids[at : at + size]) + task for at in range(0, len(ids) - size, size))


def save_with_template(name: str, folder: Path, dtype: str) -> Path:
    """`MODEL` under TRL's copy of another chat template."""
    template = files("trl").joinpath("chat_templates", f"{name}.jinja").read_text()
    (save_copy(folder, dtype) / "chat_template.jinja").write_text(template)
    return folder


def save_without_stop(folder: Path, dtype: str) -> Path:
    """`MODEL`, but it hardly ever ends a completion, so every side samples as many tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    tokenizer, head = transformers.AutoTokenizer.from_pretrained(MODEL), model.lm_head.weight.data
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(head.clone())
    model.lm_head.weight.data[tokenizer.all_special_ids] = head.mean(0)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_copy(folder: Path, dtype: str) -> Path:
    transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def save_hybrid(folder: Path, dtype: str) -> Path:
    """A random Qwen3.5 of 150M weights: the 0.8B model's proportions, on `MODEL`'s vocabulary.

    Three layers in four are gated delta nets. Being random, it almost never ends a completion.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=768,
        intermediate_size=2304,
        num_hidden_layers=12,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_reward_model(folder: Path, dtype: str) -> Path:
    """The policy's own body, with a random head."""
    torch.manual_seed(0)
    loader = transformers.AutoModelForSequenceClassification
    loader.from_pretrained(MODEL, num_labels=1, dtype=dtype).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def _answers(data: Path) -> Iterator[Row]:
    return map(_from_alpaca, json.loads((data / "alpaca_en_demo.json").read_bytes()))


def _pairs(data: Path) -> Iterator[Row]:
    return map(_from_pair, json.loads((data / "dpo_en_demo.json").read_bytes()))


def _problems(data: Path) -> Iterator[Row]:
    lines = (data / "gsm8k/train.jsonl").read_bytes().splitlines()
    return ({"prompt": _asking(json.loads(line)["question"])} for line in lines)


def _long_prompts(data: Path) -> Iterator[Row]:
    return ({"prompt": _asking(question)} for question in long_questions(data))


def _descriptions(_: Path) -> Iterator[Row]:
    return repeat({"prompt": _asking("Describe this picture in detail.")})


def _conversations(data: Path) -> Iterator[Row]:
    """Short exchanges, joined."""
    encode = transformers.AutoTokenizer.from_pretrained(MODEL).encode
    exchanges = (as_conversation(row)["messages"] for row in _answers(data))
    short = (e for e in exchanges if sum(len(encode(m["content"])) + 5 for m in e) in TURN_TOKENS)
    while len(turns := list(islice(short, TURNS))) == TURNS:
        *prompt, last = (message for turn in turns for message in turn)
        yield {"prompt": prompt, "completion": [last]}


def _asking(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def _from_alpaca(row: dict[str, str]) -> Row:
    question = "\n".join(filter(None, [row["instruction"], row.get("input")]))
    return {
        "prompt": _asking(question),
        "completion": [{"role": "assistant", "content": row["output"]}],
    }


def _from_pair(row: dict[str, Any]) -> Row:
    parts = {
        "prompt": row["conversations"],
        "chosen": [row["chosen"]],
        "rejected": [row["rejected"]],
    }
    return {
        name: [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in turns]
        for name, turns in parts.items()
    }


_SFT = Workload("sft", _answers, 8, 1)
_GROUPS = {"num_generations": 8, "max_completion_length": 64, "beta": 0.04}
_GRPO = Workload("grpo", _problems, 4, 8, sampling=_GROUPS)
_LONG_GROUPS = {"num_generations": 16, "max_completion_length": 256, "beta": 0.0}
_IMAGE_GROUPS = {"num_generations": 8, "max_completion_length": 32, "beta": 0.0}
_WITH_IMAGES = partial(Workload, save_model=save_with_one_tile, limit=256, shows_images=True)

WORKLOADS = {
    "sft": _SFT,
    "dpo": Workload("dpo", _pairs, 4, 1),
    "grpo": _GRPO,
    "ppo": Workload("ppo", _problems, 16, 4, sampling={"max_completion_length": 32}),
    "long-rollouts": Workload("grpo", _long_prompts, 2, 1, save_without_stop, 2048, _LONG_GROUPS),
    "multi-turn": Workload(
        "sft", _conversations, 2, 1, partial(save_with_template, "qwen3"), 2048, turns=TURNS
    ),
    "hybrid-sft": replace(_SFT, save_model=save_hybrid),
    "hybrid-grpo": replace(_GRPO, save_model=save_hybrid),
    "images-dpo": _WITH_IMAGES("dpo", _pairs, 4, 1),
    "images-grpo": _WITH_IMAGES("grpo", _descriptions, 2, 8, sampling=_IMAGE_GROUPS),
}
