"""Our own loop in one plain process, without Ray or DeepSpeed. Its argument is JSON."""

import json
import sys

from raytune_llm.config.load import load_train_config
from raytune_llm.worker import train_locally

if __name__ == "__main__":
    train_locally(load_train_config(json.loads(sys.argv[1])))
