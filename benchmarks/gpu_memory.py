"""The estimate of `check` beside the memory that torch allocates on a GPU, without DeepSpeed.

python -m benchmarks.gpu_memory
"""

import gc
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu import make_network
from raytune_llm.preview import check_data
from raytune_llm.worker import train_locally
from tests.support import tiny

WAYS = {"LoRA": {}, "QLoRA": {"quantization_bit": 4}, "full": {"finetuning_type": "full"}}


def main() -> None:
    print(torch.cuda.get_device_name())
    print("| Tuning | Tokens a micro-batch | Checkpointing | Estimate, GiB | Peak, GiB | Ratio |")
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.save_model(Path(scratch, "model"), make_network().unload())
        Path(scratch, "rows.txt").write_text("a" * 40_000)
        common = {"stage": "sft", "model_name_or_path": model, "dataset": f"{scratch}/rows.txt"}
        common |= {"output_dir": f"{scratch}/run", "overwrite_output_dir": True, "max_steps": 2}
        common |= {"global_batch_size": 8, "learning_rate": 1e-5, "deepspeed": "zero0"}
        for way, own in WAYS.items():
            for tokens, checkpointing in [(2048, True), (16384, True), (8192, False)]:
                batching = {"max_tokens_per_pass": tokens, "gradient_checkpointing": checkpointing}
                config = tiny.config_of(common | own | batching)
                estimate = check_data(config, None, colour=False)["memory"]["worker"]
                gc.collect()
                torch.cuda.reset_peak_memory_stats()
                train_locally(config)
                peak = torch.cuda.max_memory_allocated() / 2**30
                figures = f"{estimate:.1f} | {peak:.1f} | {estimate / peak:.2f}"
                print(f"| {way} | {tokens} | {checkpointing} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
