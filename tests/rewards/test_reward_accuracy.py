"""`accuracy` and `repetition`, through `reward_function`. The cases are model-written."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import raytune_llm
from raytune_llm import UserError

CASES = Path(__file__).parents[1] / "cases"


def accuracy(text, **columns):
    cells = {name: [cell] for name, cell in columns.items()}
    (score,) = raytune_llm.reward_function("accuracy")(completions=[text], **cells)
    return score


@pytest.mark.parametrize("line", (CASES / "accuracy.jsonl").read_text().splitlines())
def test_the_listed_cases(line):
    row = json.loads(line)
    expected = row.pop("right_score")
    assert accuracy(row.pop("completion"), **row) == expected


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<think>", "</think>"),
        ("", "</think>"),
        ("<reasoning>", "</reasoning>"),
        ("<seed:think>", "</seed:think>"),
        ("[THINK]", "[/THINK]"),
        ("<Thought>", "</Thought>"),
        ("<|inner_prefix|>", "<|inner_suffix|>"),
        ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
        (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
@pytest.mark.parametrize(
    "form", [r"\boxed{%d}", "<answer>%d</answer>", "\nAnswer: %d", "\n#### %d"]
)
def test_a_draft_in_the_reasoning_never_counts(start, end, form):
    text = start + form % 9 + end
    assert [accuracy(text + form % 12, solution=right) for right in (12, 9)] == [1, 0]
    assert accuracy(text + "I give up.", solution=9) == 0
    if start:
        assert accuracy(start + form % 9, solution=9) == 0


# The right answer, completions that give it, and completions that do not.
JUDGED = [
    (
        "34",
        [
            *("34", "**Answer:** 34", "Final answer: **34**.", "answer: $34$", "Answer:\n34"),
            *("The answer is 34.", "So the answer is: 34 apples", "Answer: 34. That took 2 steps."),
            *("Answer: 34 (since 30 + 4)", "Answer: 33\nNo, wait.\nAnswer: 34", "Answer: $34.00"),
            *(
                "答案\uff1a34",
                "所以答案是34个。",
                "答えは34です。",
                "30 + 4\n#### 34",
                "Answer: x = 34",
            ),
            *("\\boxed{33} is off.\nAnswer: 34", r"\boxed{33} is off, so \boxed{34}"),
            *("<answer>33</answer><answer>34</answer>", r"\boxed{34}, and the answer is unique."),
            *("Answer:\n\\[\n34\n\\]", r"<answer>\boxed{34}</answer>", "Answer: 34\n\nBye 4 now"),
            *("<|START_RESPONSE|>Answer: 34<|END_RESPONSE|>", r"\boxed{34 \text{ apples}}"),
            *("\\boxed{34}\n\n#### Notes", "\\boxed{34}\nTo check the answer: 30 + 2 is less."),
        ],
        [
            *("", "Answer: 3", "Answer: 345", "Answer: -34", "Answer: 34.5", "Answer: 33 or 34"),
            *("I saw 34 birds and gave up.", r"\boxed{33} or \boxed{34}", "Answer: 34\nAnswer: 9"),
            *(r"\boxed{34", "<answer></answer>", "Answer:", "<answer></answer> 34"),
        ],
    ),
    (
        34,
        [
            *("Answer = 34", "### Answer\n34", "**Final Answer**\n\n34", '{"answer": 34}'),
            *("Answer: 34\nI hope this answer is helpful!", "Answer: 34 because 30 plus 4"),
            *("Answer: 34, not 35", "<ANSWER>34</ANSWER>", r"\boxed{34}, in a \boxed{} as asked"),
            *(r"Answer: \$34", "Answer: €34", "Answer: 34°", "Answer: 34 km/h", "Answer: 34 cm²"),
            "<answer>She had 30 and got 4 more. That makes 34.</answer>",
        ],
        [
            *("Answer: 35, not 34", "The answer is not 34.", "Answer: either 33 or 34"),
            *("Answer: between 30 and 34", "Answer: more than 34", "Answer: 30 4", "Answer: 3**4"),
            *("Answer: 34 million", "答案:34万", "<answer>She has 5 left after 34 days</answer>"),
        ],
    ),
    (3_400_000, ["Answer: 3.4 million", "答案:340万", "Answer: 3 400 000"], ["Answer: 3.4"]),
    (3.5, ["Answer: 3 1/2"], ["Answer: 3 1/4"]),
    (r"2\sqrt{3}", ["Answer: 2√3"], ["Answer: 2"]),
    ("x^2", ["Answer: x**2", "Answer: x²"], ["Answer: 2x"]),
    (r"\frac 3 4", ["Answer: 0.75"], ["Answer: 3, 4"]),
    (r"\log_2 3", [r"\boxed{\log_{2}(3)}"], ["Answer: 3"]),
    ("2 m^2 + 1", [r"\boxed{1 + 2m^2}"], ["Answer: 3"]),
    ("3 1/2 cups", [r"\boxed{\frac{7}{2}}", r"Answer: \frac{7}{2} cups"], ["Answer: 7/2 pints"]),
    ("seven", ["Answer: 7", "<answer>Seven</answer>"], ["Answer: eleven"]),
    ("5 hours", ["Answer: 5", "Answer: It takes 5 hours."], ["Answer: 5 minutes"]),
    ("Boeing 747 in 1969", ["Answer: boeing 747 in 1969"], ["Answer: Airbus 747 in 1969"]),
    ("1939-1945", ["Answer: 1939\u20131945"], ["Answer: 1914-1920"]),
    ("3:15", ["Answer: 3:15"], ["Answer: 6:30"]),
    ("10/06/2019", ["Answer: 10/06/2019"], ["Answer: 05/03/2019"]),
    ("3月5日", ["答案是3月5日。"], ["答案是5月3日。"]),
    ("Fe2O3", ["Answer: Fe2O3"], ["Answer: Fe3O2"]),
    ("AB", ["Answer: AB"], ["Answer: AB-", "Answer: -AB"]),
    ("not_spam", ["Answer: Not_Spam"], ["Answer: spam"]),
    (["1969", "July 1969"], ["Answer: 1969", "Answer: july 1969"], ["Answer: July"]),
    (np.array(["NYC", "New York"]), ["Answer: NYC"], ["Answer: York"]),
    (
        "A",
        ["故选A。", "答案是A选项", "The correct option is A", "The answer is A because it is."],
        ["A. 1\nB. 2\nC. 3", "The answer is a dog."],
    ),
    ("1,000", ["Answer: 1000", r"\boxed{1{,}000}", "Answer: 1e3"], ["Answer: 1"]),
    ("3 + 4 = <<3+4=7>>7\n#### 7", ["Answer: 7"], ["Answer: 3"]),
    ("Add 3 and 4. That makes 7.", ["Answer: 7"], ["Answer: 4"]),
    (r"<think>\boxed{3}?</think>It is \boxed{7}.", ["Answer: 7"], ["Answer: 3"]),
    ("18 dollars", ["Answer: 18"], ["Answer: 17 dollars"]),
    (34.0, ["Answer: 34"], ["Answer: 340"]),
    (1e-07, [r"\boxed{10^{-7}}", "Answer: 1e-7"], ["Answer: 0", r"\boxed{0.0000002}"]),
    ("2.5e-05", ["Answer: 0.000025"], ["Answer: 2.5"]),
    (1e21, [r"\boxed{10^{21}}"], ["Answer: 1"]),
    (0.1 + 0.2, ["Answer: 0.3"], ["Answer: 0.31"]),
    (0, ["Answer: 0.0"], ["Answer: 0.0000001"]),
    (r"\frac{1}{3}", ["Answer: 1/3", "Answer: 0.333333"], ["Answer: 0.3"]),
    ("(1, 2)", [r"\boxed{(1,2)}"], ["Answer: 12", r"\boxed{(2, 1)}"]),
    (["2", "3"], [r"\boxed{3} and \boxed{2}", "Answer: x = 2 or x = 3"], ["Answer: 2"]),
    ([1, 2], [r"\boxed{[1,2]}"], [r"\boxed{[1, 3]}"]),
    ("3:4", [r"\boxed{3:4}"], [r"\boxed{4:3}"]),
    ("3+2abc", [r"\boxed{2abc+3}"], ["Answer: 3"]),
    ("5 March", ["Answer: 5 march"], ["Answer: 5 April"]),
    ("$xy$", [r"\boxed{yx}"], [r"\boxed{x}"]),
    ("a+b", [r"\boxed{b + a}"], [r"\boxed{a - b}"]),
    ("x-y", [r"\boxed{-y + x}"], [r"\boxed{y - x}"]),
    ("(a, b)", [r"\boxed{(a,b)}"], [r"\boxed{[a, b]}"]),
    ("n!", [r"\boxed{n!}"], [r"\boxed{n}"]),
    (r"\pi", [r"\boxed{\pi}"], [r"\boxed{3}"]),
    (r"\sin x", [r"\boxed{\sin(x)}"], [r"\boxed{\cos x}"]),
    (
        "Paris",
        ["paris", r"\boxed{\text{Paris}}", "Answer: **PARIS**!", 'The answer is "Paris".'],
        ["<answer>Pairs</answer>", "Answer: not Paris", "Answer: Paris or Rome", ""],
    ),
    ("the Eiffel Tower", ["Answer: Eiffel tower. It is tall."], ["Answer: Tower"]),
    ("St. Louis", ["Answer: St. Louis", "<answer>st louis</answer>"], ["Answer: St. Paul"]),
    ("Jean-Paul Sartre", ["Answer: Jean Paul Sartre"], ["Answer: Jean-Paul Marat"]),
    ("Apollo 11", ["Answer: apollo 11"], ["Answer: Gemini 11"]),
    ("May 5, 1990", ["Answer: May 5 1990"], ["Answer: June 5, 1990"]),
    ("2019-05-03", ["Answer: 2019-05-03"], ["Answer: 2019-03-05"]),
    ("H2O", ["Answer: H2O"], ["Answer: O2H"]),
    ("C++", ["Answer: C++"], ["Answer: C", "Answer: C#"]),
    ("北京", ["答案:北京。", r"\boxed{北京}"], ["答案:京北"]),
    ("กรุงเทพ", ["<answer>กรุงเทพ</answer>"], ["<answer>เชียงใหม่</answer>"]),
    ("Zürich", ["Answer: ZU\u0308RICH"], ["Answer: Zug"]),
    (r"2 \text{ hours } 5 \text{ minutes}", [r"\boxed{2\text{ hours }5\text{ minutes}}"], ["7"]),
    (["NYC", "New York"], ["Answer: new york"], ["Answer: York"]),
    ("no", ["No.", "Answer: No, it is not.", r"\boxed{\text{No}}"], ["Answer: No, or yes", "Not"]),
    (True, ["Answer: Yes", "<answer>true</answer>"], ["Answer: No"]),
    (False, ["Answer: False"], ["Answer: True"]),
    (
        "B",
        ["B", "Answer: (B)", "Answer: B. Paris", r"\boxed{\textbf{(B)}\ 12}", "The answer is b."],
        ["Answer: A", "Answer: A or B", "Answer: B, C", "Answer: (B) or (C)", "Answer: Both"],
    ),
    ("(A)", ["Answer: A", "Answer: Option A"], ["Answer: A dog"]),
    ("C. Rome", ["Answer: C", "Answer: C. Rome"], ["Answer: D"]),
]


@pytest.mark.parametrize(("right", "good", "bad"), JUDGED, ids=[str(each[0]) for each in JUDGED])
def test_answers_are_judged_as_a_reader_would(right, good, bad):
    scores = {text: accuracy(text, solution=right) for text in good + bad}
    assert scores == dict.fromkeys(good, 1) | dict.fromkeys(bad, 0)


def test_the_right_answer_is_taken_from_the_likeliest_column_that_is_filled():
    verls = {"style": "rule", "ground_truth": "34"}
    for columns in (
        {"reward_model": verls},
        {"reward_model": json.dumps(verls)},
        {"reward_model": verls | {1: "a key that is not text"}},
        {"reward_model": {1: "9"}, "answer": "34"},
        {"reward_model.ground_truth": "34", "solution": "9"},
        {"Solution": "9", "Answer": "34"},
        {"solution": "34", "answer": " ", "ground_truth": float("nan"), "reward_model": None},
    ):
        assert [accuracy(f"Answer: {n}", **columns) for n in (34, 9)] == [1, 0]


def test_a_solution_that_does_not_say_its_result_gives_no_score():
    worked = "The rest takes $2 \\times 20 = 40$ days. With the first 20 that makes 60, 5 fewer."
    assert accuracy("Answer: 40", solution=worked) is None


@pytest.mark.parametrize(
    "piece",
    ["<think>", "<answer>", r"\boxed{", "Answer: ", " ", "(", "a", "9", "9 ", "\\(", "$", "*", "#"],
)
def test_a_degenerate_completion_is_graded_quickly(piece):
    accuracy("1", solution="1")
    started = time.process_time()
    for text in (piece * 20_000, "Answer: x" + piece * 20_000 + "y"):
        assert [accuracy(text, solution=right) for right in ("34", "B")] == [0, 0]
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    "sentence",
    [
        "the weather is fine today so we walk in the park ",
        "今天天气很好我们一起去公园散步",
        "きょうはとても天気がいいので公園へ行きます。",
        "วันนี้อากาศดีมากเราไปเดินเล่นที่สวนสาธารณะ",
        "오늘 날씨가 좋아서 공원에 갑니다 ",
    ],
)
def test_repetition_is_found_in_any_script(sentence):
    once, tenfold = raytune_llm.reward_function("repetition")([sentence, sentence * 10])
    assert once == 0 and tenfold == pytest.approx(-0.9, abs=0.02)


def test_a_reward_function_takes_settings_messages_and_spare_columns():
    repetition = raytune_llm.reward_function("repetition", repetition_n_grams=1)
    chat = [{"role": "assistant", "content": "a a"}]
    assert repetition(completions=["a b", chat], solution=[1, 2]) == [0, -0.5]
    cosine = raytune_llm.reward_function("cosine", max_completion_length=4)
    texts, ids = ["<think>Answer: 1</think>Answer: 2"] * 2, [[0] * 4] * 2
    with ThreadPoolExecutor() as threads:
        scores = threads.submit(cosine, texts, completion_ids=ids, solution=["2.0", "1"]).result()
    assert scores == [0.5, 0]
    overlong = raytune_llm.reward_function("soft_overlong", soft_max_length=4, soft_cache_length=2)
    assert overlong(completion_ids=[[0] * 3]) == [-0.5]


@pytest.mark.parametrize(
    ("name", "keys", "arguments", "message"),
    [
        ("acuracy", {}, {}, "Choose from accuracy"),
        ("repetition", {"repetition_ngrams": 2}, {}, "Did you mean `repetition_n_grams`"),
        ("repetition", {"repetition_n_grams": 0}, {}, "cannot be 0"),
        ("format", {"cosine_max_len": 9}, {}, "format has no `cosine_max_len`"),
        ("soft_overlong", {}, {}, "needs a `soft_cache_length`"),
        ("format", {}, {"completions": "a"}, "must be a list"),
        ("cosine", {}, {"completions": ["a"], "solution": ["1"]}, "needs `completion_ids`"),
        ("accuracy", {}, {"completions": ["a"]}, "needs the right answers"),
        ("accuracy", {}, {"completions": ["a"], "solution": "1"}, "`solution` as a list"),
        ("accuracy", {}, {"completions": ["a"], "answer": [{"text": "a"}]}, "Name its field"),
    ],
)
def test_a_mistake_with_a_reward_function_is_named(name, keys, arguments, message):
    with pytest.raises(UserError, match=message):
        raytune_llm.reward_function(name, **keys)(**arguments)
