"""`predict_with_generate`: the model that a run has saved answers its evaluated rows."""

import logging
from dataclasses import replace

from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.serve import SpeakingConfig
from raytune_llm.config.settings import TemplateSettings
from raytune_llm.config.stages import SftConfig
from raytune_llm.evaluation.answers import AnswerExam
from raytune_llm.evaluation.exam import Spread
from raytune_llm.evaluation.summary import summarise
from raytune_llm.models.origin import RESULTS_FILE
from raytune_llm.serving.batch import Answering
from raytune_llm.storage.location import Location
from raytune_llm.training.job import Job
from raytune_llm.training.plan import Plan
from raytune_llm.training.run_folder import PREDICT_FILE, Record, RunFolder

log = logging.getLogger(__name__)


def predict_after(job: Job, plan: Plan, spread: Spread) -> Record:
    """Gives the run's final metrics, with the new ones."""
    config = job.config
    assert isinstance(config, SftConfig)
    model, chat = config.model, config.chat
    if config.evaluation.do_train:  # the folder knows its base and its template
        model, chat = model.of_another(job.folder.name), TemplateSettings()
    speaking = SpeakingConfig(
        model=model, chat=chat, generation=config.generation, sampler=SamplerSettings()
    )
    sources = job.sources["train" if plan.to_answer else "eval"]
    answering = Answering.of(speaking, sources, config.run.seed)
    exam = AnswerExam(replace(answering, only=plan.to_answer))
    folder, records = RunFolder(job.folder), list(spread(exam))
    with folder.drafting() as draft:
        marks = exam.mark(records, Location(str(draft)))

    found = {f"predict_{name}": summarise(values)["mean"] for name, values in marks.items()}
    log.info("%s", ", ".join(f"{name} {value:.4g}" for name, value in found.items()))
    results = folder.read_json(RESULTS_FILE) | found
    folder.write_json(PREDICT_FILE, found)
    folder.write_json(RESULTS_FILE, results)
    return results
