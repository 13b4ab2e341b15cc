"""Online stages: rollouts, and the steps of PPO, GRPO and distillation."""
