"""python jobs/sweep.py [CONFIG] [--key value ...]: `raytune-llm sweep`, as a Ray job."""

import sys

from raytune_llm.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
