"""`raytune-llm eval`, for `ray job submit`."""

import sys

from raytune_llm.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
