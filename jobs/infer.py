"""`raytune-llm infer`, for `ray job submit`."""

import sys

from raytune_llm.cli import main

if __name__ == "__main__":
    main(["infer", *sys.argv[1:]])
