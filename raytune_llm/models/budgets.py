"""How many tokens, and how many rows of logits, are computed at once. It imports no torch."""

from raytune_llm.config.train_config import TrainConfig


def micro_batch_tokens(is_gpu: bool, config: TrainConfig | None = None) -> int:
    """Enough to keep the device busy. More would cost memory and gain no speed."""
    enough = 16384 if is_gpu else 1024
    if config is None:
        return enough
    padded = config.batch.per_device_train_batch_size * config.length.cutoff_len
    return config.batch.max_tokens_per_pass or min(enough, padded)


def logit_rows(vocabulary: int, is_gpu: bool) -> int:
    """The positions whose logits exist at once. Products with fewer than 64 rows are slow."""
    return max((2**28 if is_gpu else 2**23) // vocabulary, 64)
