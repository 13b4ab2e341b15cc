"""python jobs/ppo.py [CONFIG] [--key value ...]; with no CONFIG, flags override an example."""

from raytune_llm.cli import run_job
from raytune_llm.examples import read_example

if __name__ == "__main__":
    run_job("ppo", example=read_example("ppo"))
