import pytest

from raytune_llm.config.evaluation import EvalSettings
from raytune_llm.training.evaluation import BestMetricTracker


@pytest.mark.parametrize(
    ("metric", "step"),
    [
        *[(name, 2) for name in ("loss", "perplexity", "divergence", "kl", "teacher_kl")],
        *[(name, 3) for name in ("reward", "accuracy", "rewards/margins")],
    ],
)
def test_the_best_evaluation_lies_in_its_metrics_own_direction(metric, step):
    best = BestMetricTracker(
        EvalSettings(load_best_model_at_end=True, metric_for_best_model=metric)
    )
    for number, value in enumerate([0.5, 0.1, 0.9], 1):
        best.update({"current_steps": number, f"eval_{metric}": value})
    assert best.step == step
