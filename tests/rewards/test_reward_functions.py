"""The built-in rewards, and users' own in their processes."""

import json
import math
import os
from statistics import stdev

import psutil
import pytest
import trl.rewards

from raytune_llm.config.rewards import RewardSettings
from raytune_llm.errors import UserError
from raytune_llm.rewards.builtin import BuiltIn
from tests.support import tiny
from tests.support.online import Scripted, column, own_code, read_completions, with_services


def built_in(name, **keys):
    return BuiltIn(name, RewardSettings(**keys), 100).get()


def as_chats(texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        (r"So it is \boxed{\frac{1}{2}}.", "0.5", 1),
        (r"First $3$, and so \boxed{4}", 4, 1),
        (r"\boxed{2}", r"2\sqrt{3}", 0),
        (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", 1),
        ("<think>$5$</think><answer> 1,000 </answer>", "<answer>1000</answer>", 1),
        ("<answer>It is 7.</answer>", r"We get $\boxed{7}$.", 1),
        ("24 + 48\n#### 72", "48/2 = <<48/2=24>>24 clips.\n#### 72", 1),
        (r"\boxed{24}", "48/2 = <<48/2=24>>24 clips.\n#### 72", 0),
        ("#### $18.00", "#### 18", 1),
        (r"\boxed{z + yx}", "xy + z", 1),
        ("no idea", "3", 0),
        (r"\boxed{0}", 0, 1),
        (r"\boxed{3}", None, None),
    ],
)
def test_accuracy(text, gold, expected):
    assert built_in("accuracy")([text], solution=[gold]) == [expected]


def test_gsm8k_answers_work_as_they_come(real_data):
    lines = (real_data / "gsm8k/test.jsonl").read_text().splitlines()
    answers = [json.loads(line)["answer"] for line in lines]
    answers = answers[:40] + [a for a in answers if not a.split("#### ")[1].isdecimal()]
    numbers = [int(answer.split("#### ")[1].replace(",", "")) for answer in answers]
    for change, expected in [(0, 1.0), (1, 0.0)]:
        texts = [rf"\boxed{{{number + change}}}" for number in numbers]
        assert set(built_in("accuracy")(texts, answer=answers)) == {expected}


def test_the_length_rewards_are_trls():
    texts, ids = [r"\boxed{1}", r"\boxed{2}"] * 3, [[0] * n for n in (1, 20, 50, 81, 95, 100)]
    theirs = trl.rewards.get_cosine_scaled_reward(100, -0.5, 0.0)
    expected = theirs(completions=as_chats(texts), solution=["$1$"] * 6, completion_ids=ids)
    assert built_in("cosine")(texts, ids, solution=["$1$"] * 6) == pytest.approx(expected)
    expected = trl.rewards.get_soft_overlong_punishment(100, 20)(completion_ids=ids)
    assert built_in("soft_overlong", soft_cache_length=20)(ids) == pytest.approx(expected)


def test_format_and_repetition_by_hand():
    good = "<think>a\nb</think>\n<answer>c</answer>"
    assert built_in("format")([good, good + ".", "So " + good, good * 2]) == [1, 0, 0, 0]
    texts = ["a b c A b c", "a b", "a b c d"]  # the first has 3 different runs among its 4
    assert built_in("repetition", repetition_max_penalty=-2)(texts) == [-0.5, 0, 0]


@pytest.fixture
def rewarded(train, tmp_path):
    """Runs grpo with functions from the given source."""
    rows = [{"prompt": f"q{n}", "level": n} | ({"hint": "x"} if n == 10 else {}) for n in range(11)]
    dataset = tiny.write_rows(tmp_path / "rows.jsonl", rows)

    def run(source, *names, **keys):
        file = own_code(tmp_path, source)
        given = {"reward_funcs": [name if ":" in name else f"{file}:{name}" for name in names]}
        given |= {"reward_model": [], "dataset": dataset, "disable_shuffling": True, "max_steps": 1}
        given |= {"log_completions": True, "reward_num_workers": 2}
        return train("grpo", adjust=with_services(policy=Scripted()), **given | keys)

    return run


STYLES = """
import asyncio, os

def trl_chat(prompts, completions, completion_ids, log_metric, log_extra, **kwargs):
    log_metric("mine", 7)
    log_extra("asked", [prompt[-1]["content"] for prompt in prompts])
    return [len(completion[0]["content"]) for completion in completions]

def hides_errors(completions):
    try:
        return [len(turn.get("content")) for completion in completions for turn in completion]
    except:
        return [0] * len(completions)

def trl_text(completions, level, hint, trainer_state):
    assert hint == [None] * len(hint) and trainer_state.global_step == 0
    return [len(text) + 100 * n for text, n in zip(completions, level)]

class Swift:
    def __init__(self, args):
        assert args.max_completion_length == 12

    def __call__(self, texts, **kwargs):
        assert [m[-1]["content"] for m in kwargs["messages"]] == texts
        return [float(cut) for cut in kwargs["is_truncated"]]

async def waits(completions, **kwargs):
    await asyncio.sleep(0)
    return [None if n else os.getpid() for n in kwargs["level"]]
"""


def test_functions_for_trl_and_ms_swift_work_unchanged_in_other_processes(rewarded):
    before = set(psutil.Process().children())
    folder = rewarded(
        STYLES, "trl_chat", "trl_text", "Swift", "waits", "hides_errors", reward_weights="1,2,3,0,0"
    )
    (found,), (logged,) = read_completions(folder), tiny.read_log(folder)
    lengths, levels = list(map(len, found["completion"])), [n // 3 for n in range(15)]
    assert found["trl_chat"] == found["hides_errors"] == lengths
    assert found["trl_text"] == [n + 100 * level for n, level in zip(lengths, levels, strict=True)]
    assert found["Swift"] == [length == 12 for length in lengths]
    assert found["waits"][0] != os.getpid() and found["waits"][3:] == [None] * 12
    parts = zip(found["trl_chat"], found["trl_text"], found["Swift"], strict=True)
    assert found["total_reward"] == [a + 2 * b + 3 * c for a, b, c in parts]
    assert found["asked"] == [f"q{level}" for level in levels] and found["step"] == [1] * 15
    assert (logged["mine"], logged["reward_failures"]) == (7, 0)
    assert logged["rewards/trl_chat/std"] == pytest.approx(stdev(lengths))
    assert set(psutil.Process().children()) <= before


FAILING = """
import os, time

def judge(text):
    if len(text) == 6:
        {}
    return len(text)

def reward(completions):
    return [judge(text) for text in completions]
"""


@pytest.mark.parametrize(
    ("way", "cause"),
    [
        ("1 / 0", "line 6, in judge"),
        ("return None", "Every reward gave None"),
        ("return float('inf')", "gave inf"),
        ("os._exit(3)", "ended its process"),
        ("time.sleep(600)", "line 6 in judge"),
    ],
)
def test_a_completion_whose_reward_fails_is_left_out_and_counted(rewarded, caplog, way, cause):
    keys = {"reward_timeout": 1.5 if "sleep" in way else 60, "reward_num_workers": 3}
    folder = rewarded(FAILING.format(way), "reward", loss_type="dapo", global_batch_size=9, **keys)
    (found,), (logged,) = read_completions(folder), tiny.read_log(folder)
    lengths = list(map(len, found["completion"]))
    assert logged["reward_failures"] == lengths.count(6) > 0 and cause in caplog.text
    loss, tokens = 0, 0
    for at in range(0, 9, 3):
        kept = [n for n in lengths[at : at + 3] if n != 6]
        for length, advantage in zip(lengths[at : at + 3], found["advantages"][at:], strict=False):
            if length == 6:
                assert advantage is None
                continue
            spread = stdev(kept) if len(kept) > 1 else math.inf
            assert advantage == pytest.approx((length - sum(kept) / len(kept)) / (spread + 1e-4))
            loss, tokens = loss - advantage * (length + 1), tokens + length + 1
    assert logged["loss"] == pytest.approx(loss / tokens, abs=1e-5)


BY_GROUP = """
import time

def rank(completions, level):
    if 1 in level:
        {}
    return [n % 3 for _ in range(len(completions) // 3) for n in range(3)]
"""


@pytest.mark.parametrize("way", ["1 / 0", "time.sleep(600)"])
def test_a_row_that_fails_leaves_the_other_groups_whole(rewarded, way):
    folder = rewarded(
        BY_GROUP.format(way),
        "rank",
        reward_num_workers=1,
        reward_timeout=0.5 if "sleep" in way else 60,
    )
    assert read_completions(folder)[0]["rank"] == [0, 1, 2, *[None] * 3, *[0, 1, 2] * 3]


def test_a_gold_answer_that_is_a_list_reaches_the_reward(rewarded, tmp_path):
    rows = [{"prompt": "q", "answer": ["a", "b", "c"]}, {"prompt": "r", "answer": {"tests": 1}}]
    source = "def size(completions, answer):\n    return list(map(len, answer))"
    folder = rewarded(source, "size", dataset=tiny.write_rows(tmp_path / "lists.jsonl", rows))
    assert read_completions(folder)[0]["size"] == [3, 3, 3, 1, 1, 1]


def test_an_evaluation_with_no_reward_at_all_is_an_error(rewarded):
    with pytest.raises(UserError, match="No evaluated completion has a reward"):
        rewarded("def f(completions):\n    1 / 0", "f", do_train=False, val_size=2)


def test_a_reward_that_keeps_failing_stops_the_run_with_the_users_traceback(rewarded, tmp_path):
    with pytest.raises(UserError, match="no reward for 3 step") as caught:
        rewarded("def reward(completions):\n    return {}['x']", "reward", max_steps=9)
    assert 'mine.py", line 2, in reward' in str(caught.value) and "KeyError" in str(caught.value)
    assert "raytune_llm/" not in str(caught.value)
    assert column(tmp_path / "run", "reward_failures") == [15, 15]
    assert not column(tmp_path / "run", "reward")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(completions): return [1]", "gave 1 rewards for 6 completions"),
        ("def f(completions): return 1.0", "must return a list of numbers"),
        ("def f(completions, solution): pass", "needs `solution`, which no row has"),
        ("def f(completions, **more): more['solution']", "needs `solution`, which no row has"),
        ("def f(level, **more): pass", "takes `level` first, and that is a column"),
        ("def f(solution, completion_ids): pass", "needs `solution`"),
        ("def g(): pass", "has no function `f`"),
        ("import nowhere", "No module named 'nowhere'"),
    ],
)
def test_a_function_that_can_never_work_is_found_before_step_1(rewarded, tmp_path, source, message):
    with pytest.raises(UserError, match=message):
        rewarded(source, "f")
    assert not (tmp_path / "run/run.json").exists()


def test_check_finds_that_accuracy_has_no_column(check, stage_keys):
    with pytest.raises(UserError, match="accuracy needs the right answers"):
        check(**stage_keys["grpo"], reward_funcs="format,accuracy")
