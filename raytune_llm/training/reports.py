"""What a finished run leaves for people: curves, a model card and the final metrics."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from raytune_llm.models.card import model_card
from raytune_llm.models.origin import RESULTS_FILE
from raytune_llm.training.job import Job
from raytune_llm.training.run_folder import Record, RunFolder

_CURVES = ("loss", "eval_loss", "accuracy", "eval_accuracy", "reward", "kl")
_BOOKKEEPING = {
    "current_steps",
    "total_steps",
    "lr",
    "grad_norm",
    "tokens",
    "elapsed_time",
    "remaining_time",
}


def write_reports(job: Job, folder: RunFolder) -> dict[str, float]:
    records = folder.records()
    results = {key: value for key, value in records[-1].items() if key not in _BOOKKEEPING}
    results |= {
        "steps": records[-1]["current_steps"],
        "train_loss": fmean(record["loss"] for record in records),
        "tokens_per_second": fmean(record["tokens_per_second"] for record in records),
    }
    for key in _CURVES:
        if points := [(r["current_steps"], r[key]) for r in records if key in r]:
            _curve(key, points).savefig(folder.path / f"training_{key}.png", dpi=100)
    (folder.path / "README.md").write_text(_model_card(job, results), encoding="utf-8")
    folder.write_json(RESULTS_FILE, results)
    return results


def _curve(key: str, points: list[tuple[int, float]]) -> Figure:
    steps, values = zip(*points, strict=True)
    memory = min(len(values) / 100, 0.9)
    smoothed = [values[0]]
    for value in values[1:]:
        smoothed.append(memory * smoothed[-1] + (1 - memory) * value)

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, values, ".-", color="C0", alpha=0.3, label="logged")
    axes.plot(steps, smoothed, color="C0", label="smoothed")
    axes.set(xlabel="step", ylabel=key)
    axes.legend()
    return figure


def _model_card(job: Job, results: Record) -> str:
    config, tuning = job.config, job.config.tuning
    data = ", ".join(f"`{Path(name).name}`" for name in config.data.dataset)
    text = (
        f"`{job.model.name}`, trained with raytune-llm's {config.stage} stage on {data}. "
        "`run.json` has the settings, the library versions and the row counts."
    )
    if tuning.makes_adapter and (job.merged_adapters or job.model.config_changes):
        text += (
            "\n\nThis adapter was trained on a changed base, which `origin.json` describes. Plain "
            "PEFT does not read that file, so run `raytune-llm export` to use it elsewhere."
        )
    library, tags = (
        "peft" if tuning.makes_adapter else "transformers",
        [config.stage, tuning.finetuning_type],
    )
    return model_card(job.folder.name, job.model, library, tags, text, results)
