"""What a finished run leaves for people: curves, a model card and the final metrics."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from raytune_llm.errors import without_secrets
from raytune_llm.models.origin import RESULTS_FILE, model_card
from raytune_llm.training.job import Job
from raytune_llm.training.run_folder import CARD_FILE, EVAL_FILE, TRAIN_FILE, Record, RunFolder

_CURVES = ("loss", "accuracy", "perplexity", "rewards/margins", "reward", "kl", "divergence")
_NOT_RESULTS = {
    "current_steps",
    "total_steps",
    "lr",
    "grad_norm",
    "tokens",
    "skipped_rows",
    "elapsed_time",
    "remaining_time",
}


def write_reports(job: Job, folder: RunFolder) -> dict[str, float]:
    """Write the results, the plots and the model card. Returns the final metrics."""
    records = folder.records()
    last = {key: value for key, value in records[-1].items() if key not in _NOT_RESULTS}
    evaluated = {key: value for key, value in last.items() if key.startswith("eval_")}
    if folder.manifest.ours([EVAL_FILE]):  # the model that was saved is not the last
        evaluated = folder.read_json(EVAL_FILE)
    trained = {key: value for key, value in last.items() if key not in evaluated}
    trained |= {
        "steps": records[-1]["current_steps"],
        "skipped_steps": sum("skipped_rows" in record for record in records),
    }
    for key, name in {"loss": "train_loss", "tokens_per_second": "tokens_per_second"}.items():
        if points := _points(records, key):
            trained[name] = fmean(value for _, value in points)
    trained = trained if job.config.evaluation.do_train else {}
    for name, part in {TRAIN_FILE: trained, EVAL_FILE: evaluated}.items():
        if part:
            folder.write_json(name, part)

    results = trained | evaluated
    if trained:
        with folder.staging() as path:
            for key in (*_CURVES, *(f"eval_{key}" for key in _CURVES)):
                if points := _points(records, key):
                    name = f"training_{key.replace('/', '_')}.png"
                    _curve(key, points).savefig(path / name, dpi=100)
            (path / CARD_FILE).write_bytes(_model_card(job, results).encode(errors="replace"))
    folder.write_json(RESULTS_FILE, results)
    return results


def _points(records: list[Record], key: str) -> list[tuple[int, float]]:
    return [(each["current_steps"], each[key]) for each in records if each.get(key) is not None]


def _curve(key: str, points: list[tuple[int, float]]) -> Figure:
    steps, values = zip(*points, strict=True)
    smoothing = min(len(values) / 100, 0.9)
    smoothed = [values[0]]
    for value in values[1:]:
        smoothed.append(smoothing * smoothed[-1] + (1 - smoothing) * value)

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, values, ".-", color="C0", alpha=0.3, label="logged")
    axes.plot(steps, smoothed, color="C0", label="smoothed")
    axes.set(xlabel="step", ylabel=key)
    axes.legend()
    return figure


def _model_card(job: Job, results: Record) -> str:
    config, tuning = job.config, job.config.tuning
    data = ", ".join(f"`{Path(name).name}`" for name in without_secrets(config.data.dataset))
    name = without_secrets(job.model.name)
    how = f"{config.stage} stage on {data}" if data else "`TrainingClient`"
    text = (
        f"`{name}`, trained with raytune-llm's {how}. "
        "`run.json` has the settings, the library versions and the row counts."
    )
    if tuning.makes_adapter:
        text += job.model.adapter_caveat(job.merged_adapters)
    library = "peft" if tuning.makes_adapter else "transformers"
    tags = [config.stage, tuning.finetuning_type]
    return model_card(job.folder.last_part, job.model.base, library, tags, text, results)
