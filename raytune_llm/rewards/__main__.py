"""Started by `FunctionPool`, with two file descriptors."""

import os
import signal
import sys

from raytune_llm.rewards.host import answer_calls

if __name__ == "__main__":
    answer_calls(*map(int, sys.argv[1:]))
    os.killpg(os.getpid(), signal.SIGKILL)  # with whatever the functions have started
