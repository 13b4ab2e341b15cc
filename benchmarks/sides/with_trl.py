"""A training workload in TRL. Its argument is JSON; its environment need not have raytune-llm."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
import trl
from length_reward import length
from step_log import StepLog

LORA = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
IN_ORDER = {"train_sampling_strategy": "sequential"}


def lora_for(rows: datasets.Dataset) -> peft.LoraConfig:
    """With images, all-linear would train the vision tower too. Ours trains the language model."""
    has_images = "images" in rows.column_names
    return replace(LORA, target_modules=r".*text_model.*_proj") if has_images else LORA


def read_rows(data: str) -> datasets.Dataset:
    rows = datasets.Dataset.from_list(json.loads(Path(data).read_text()))
    if "images" in rows.column_names:
        rows = rows.cast_column("images", datasets.List(datasets.Image()))
    return rows


def sft(model: str, rows: datasets.Dataset, dtype: str, **keys: Any) -> Any:
    keys["max_length"] = 512 if "packing" in keys else None  # the rows were chosen to fit
    settings = trl.SFTConfig(model_init_kwargs={"dtype": dtype}, **IN_ORDER, **keys)
    return trl.SFTTrainer(model, args=settings, train_dataset=rows, peft_config=LORA)


def dpo(model: str, rows: datasets.Dataset, dtype: str, **keys: Any) -> Any:
    settings = trl.DPOConfig(model_init_kwargs={"dtype": dtype}, max_length=512, **IN_ORDER, **keys)
    return trl.DPOTrainer(model, args=settings, train_dataset=rows, peft_config=lora_for(rows))


def grpo(model: str, rows: datasets.Dataset, dtype: str, **keys: Any) -> Any:
    settings = trl.GRPOConfig(
        model_init_kwargs={"dtype": dtype},
        temperature=0.9,
        loss_type="grpo",
        shuffle_dataset=False,
        **keys,
    )
    return trl.GRPOTrainer(model, length, settings, rows, peft_config=lora_for(rows))


def ppo(model: str, rows: datasets.Dataset, dtype: str, reward_model: str, **keys: Any) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    # TRL takes every pad id for padding, and this model's own also ends its turns.
    tokenizer.pad_token = "<empty_output>"
    prompts = tokenizer.apply_chat_template(list(rows["prompt"]), add_generation_prompt=True)
    scorer = transformers.AutoModelForSequenceClassification
    settings = PPOConfig(
        response_length=keys.pop("max_completion_length"),
        temperature=0.9,
        num_ppo_epochs=1,
        stop_token="eos",
        num_sample_generations=0,
        **keys,
    )
    return PPOTrainer(
        args=settings,
        processing_class=tokenizer,
        model=transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype),
        ref_model=None,
        reward_model=scorer.from_pretrained(reward_model, dtype=dtype),
        value_model=scorer.from_pretrained(reward_model, dtype=dtype),
        train_dataset=datasets.Dataset.from_dict({"input_ids": prompts["input_ids"]}),
        peft_config=LORA,
    )


def main(stage: str, model: str, data: str, dtype: str, log: str, **keys: Any) -> None:
    trainer = {"sft": sft, "dpo": dpo, "grpo": grpo, "ppo": ppo}[stage](
        model,
        read_rows(data),
        dtype,
        bf16=dtype == "bfloat16",
        use_cpu=True,
        learning_rate=1e-4,
        num_train_epochs=1,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **keys,
    )
    trainer.add_callback(StepLog(log, counts_tokens="packing" in keys))
    trainer.train()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
