"""Tasks of lm-eval (lm-evaluation-harness) on our sampler. Import it only when one is asked for."""
