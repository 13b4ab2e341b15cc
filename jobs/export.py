"""python jobs/export.py [CONFIG] [--key value ...]: `raytune-llm export`, as a Ray job."""

import sys

from raytune_llm.cli import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
