"""python jobs/grpo.py [CONFIG] [--key value ...]; jobs/configs/grpo.yaml is an example."""

from raytune_llm.cli import run_job

if __name__ == "__main__":
    run_job("grpo")
