"""Teaching a base model to stop, where its template ends turns with a token that it never saw.

That token's row in the head is like those of the other unused tokens, so no LoRA of the layers
can make it the likeliest. The row itself must be trained.
"""

import gc
import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.train_config import ANSWERS
from raytune_llm.data.chat.probe import QUESTION
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.base import WeightAccess
from raytune_llm.models.lineage import ADAPTER_CONFIG, peft_config_in, trained_token_ids
from raytune_llm.models.vocabulary import untrained, vocabulary_layers
from raytune_llm.storage.location import Location
from raytune_llm.training.job import Job

log = logging.getLogger(__name__)


def load_with_stop_token(
    job: Job,
    checkpoint: Location | None,
    load: Callable[[TuningSettings], Network],
    access: WeightAccess,
) -> Network:
    """Load the network. A new LoRA also trains the template's untrained tokens' rows."""
    tuning = job.config.tuning
    if not _may_train_tokens(job):
        return load(tuning)
    if checkpoint:  # train the same tokens as the run that wrote it
        stored = json.loads((checkpoint / ADAPTER_CONFIG).read() or "{}")
        return load(with_tokens(job, trained_token_ids(peft_config_in(stored))))
    network = load(tuning)
    with access.usable(network):
        ids = _untrained_ids(job, network)
    if not ids:
        return network
    log.info(
        "This model was never trained on the template's %s, so the adapter trains those tokens "
        "too. Loading it again for that.",
        ", ".join(map(job.template.id_to_token, ids)),
    )
    del network
    gc.collect()
    return load(with_tokens(job, ids))


def warn_if_unable_to_stop(job: Job, network: Network) -> None:
    if job.labels or job.config.row_kind == "text" or not job.config.evaluation.do_train:
        return
    if ids := _untrained_ids(job, network):
        tokens = ",".join(map(job.template.id_to_token, ids))
        log.warning(
            "The template uses %s, which this model seems never to have been trained on, so it may "
            "not learn to stop. To train those rows, set `add_tokens: '%s'`.",
            tokens,
            tokens,
        )


def _may_train_tokens(job: Job) -> bool:
    """Not in an online stage, whose sampler is built from the config alone."""
    config, tuning = job.config, job.config.tuning
    return (
        config.evaluation.do_train
        and config.row_kind in ANSWERS
        and tuning.finetuning_type == "lora"
        and not tuning.freeze_language_model
        and not job.model.continues_adapter(tuning)
        and "trainable_token_indices" not in tuning.peft_config
    )


def _untrained_ids(job: Job, network: Network) -> list[int]:
    """The template's untrained special tokens, but none if the head can predict the stop token."""
    model, template, stop = unwrap(network), job.template, job.template.stop_ids[0]
    if not untrained([model.get_output_embeddings()], [stop]):
        return []
    markers = template.tokenizer.get_added_tokens_decoder().keys() & template.prompt_ids([QUESTION])
    return untrained(vocabulary_layers(model).values(), {*markers, stop})


def with_tokens(job: Job, ids: Iterable[int]) -> TuningSettings:
    tuning = job.config.tuning
    tokens = dict.fromkeys((*tuning.add_tokens, *map(job.template.id_to_token, ids)))
    return replace(tuning, add_tokens=tuple(tokens))
