"""The entrypoint of the UI's jobs. Keys come in an environment variable, never through a shell."""

import base64
import json
import os
import tempfile

from raytune_llm.cli import main
from raytune_llm.config.commands import LAUNCH_VARIABLE

if __name__ == "__main__":
    command, keys = json.loads(base64.b64decode(os.environ[LAUNCH_VARIABLE]))
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        json.dump(keys, config)
        config.flush()
        main([command, config.name])
