"""A stage's first update, taken out of a run so that a test can repeat it."""

from unittest import mock

import pytest

from raytune_llm.training.learner import Learner
from raytune_llm.worker import train_locally
from tests.support import tiny

# A short pass limit, so that a step has several passes, some of them with several groups.
_KEYS = {"max_tokens_per_pass": 200, "max_completion_length": 4}


class _Reached(Exception):
    pass


def first_update(keys, folder):
    """The learner, and the groups with the columns that its feed gave them."""

    def update(learner, groups, rate):
        if groups:
            raise _Reached(learner, groups)

    with mock.patch.object(Learner, "update", update), pytest.raises(_Reached) as reached:
        train_locally(tiny.config_of(keys | _KEYS | {"output_dir": str(folder)}))
    return reached.value.args
