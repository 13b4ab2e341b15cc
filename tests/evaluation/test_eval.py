"""`eval` in this process. The oracle is a plain forward pass on one question at a time."""

import json
import math
import shutil

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from raytune_llm import UserError
from raytune_llm.config.load import load_eval_configs
from raytune_llm.evaluation.benchmark import load_benchmark
from raytune_llm.evaluation.generation import bleu_and_rouge
from raytune_llm.evaluation.task import summarise
from raytune_llm.models.hardware import Hardware
from tests.support import tiny
from tests.support.mmlu import prepared, questions, write_csv, write_mmlu
from tests.support.online import own_code

CPU = Hardware.detect("float32", gpu=False)
HEADER = "The following are multiple choice questions (with answers) about {}.\n\n"


def item(row, cue="\nAnswer: "):
    return row[0] + "".join(f"\n{a}. {b}" for a, b in zip("ABCD", row[1:5], strict=True)) + cue


def likeliest(model, ids, letters):
    with torch.no_grad():
        return "ABCD"[model(torch.tensor([ids])).logits[0, -1, letters].argmax()]


@pytest.fixture
def mmlu(tmp_path):
    return {"task": "mmlu", "task_dir": write_mmlu(tmp_path / "tasks"), "n_shot": 2}


@pytest.mark.parametrize("template", [None, "vanilla"])
def test_choices_equal_a_plain_forward_pass_and_every_question_counts(
    evaluate, mmlu, tmp_path, template
):
    model = tiny.make_model(initializer_range=0.6)  # its choice depends on the whole prompt
    model_folder = tiny.save_model(tmp_path / "sharp", model)
    found = evaluate(**mmlu, template=template, model_name_or_path=model_folder)
    tokenizer, right = tiny.make_tokenizer(), {}
    letters = tokenizer.convert_tokens_to_ids(list("ABCD"))
    subjects = prepared(**mmlu, model_name_or_path=model_folder).benchmark.subjects
    for number, subject in enumerate(subjects):
        shots = [[each.text, *each.options, each.answer] for each in subject.shots]
        assert len(shots) == 2 and all(shot in questions(3, 10 + number) for shot in shots)
        expected, rows = [], questions(7 + number, number)
        for row in rows:
            texts = [item(each) for each in (*shots, row)]
            texts[0] = HEADER.format(subject.id.replace("_", " ")) + texts[0]
            if template:
                text = f"{texts[0]}{shots[0][5]}\n\n{texts[1]}{shots[1][5]}\n\n{texts[2]}"
            else:
                said = [texts[0], shots[0][5], texts[1], shots[1][5], texts[2].strip()]
                chat = [
                    {"role": ["user", "assistant"][n % 2], "content": each}
                    for n, each in enumerate(said)
                ]
                text = tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, tokenize=False
                )
            expected.append(likeliest(model, tokenizer(text).input_ids, letters))
        assert list(found.choices[subject.id].values()) == expected
        right[subject.id] = sum(a == row[5] for a, row in zip(expected, rows, strict=True))

    assert len({letter for each in found.choices.values() for letter in each.values()}) > 1
    (scores,), share = found.scores, sum(right.values()) / 24
    assert scores["Average"] == pytest.approx(
        {"mean": 100 * share, "stderr": 100 * math.sqrt(share * (1 - share) / 23), "count": 24}
    )
    stem = 100 * (right["astronomy"] + right["college_physics"]) / 17
    assert scores["STEM"]["mean"] == pytest.approx(stem)
    assert (found.folder / "results.log").read_text().splitlines() == [
        f"        Average: {100 * share:.2f}",
        f"           STEM: {stem:.2f}",
        f"          Other: {100 * right['anatomy'] / 7:.2f}",
    ]


def test_a_subjects_shots_are_computed_once(evaluate, mmlu, model_folder):
    keys = mmlu | {"subjects": "college_physics"}
    task = prepared(**keys, model_name_or_path=model_folder)
    (subject,) = task.benchmark.subjects
    lengths = [len(task.prompt(subject, each, 2).ids) for each in subject.questions]
    computed = [record["computed"] for record in evaluate(**keys).records]
    assert computed[0] == lengths[0] > 250
    assert max(computed[1:]) < 100


def test_the_scored_token_is_the_one_that_would_follow_the_prompt(tmp_path, mmlu):
    """This tokenizer joins a space to A, B, C and D, as most real ones do."""
    tokens = tiny.SPECIALS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġ{letter}" for letter in "ABCD"]
    merges = [("Ġ", letter) for letter in "ABCD"]
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(tiny.SPECIALS)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=tiny.CHATML, eos_token="</s>"
    )
    folder = tiny.save_model(tmp_path / "m", tiny.make_model(vocab_size=len(tokens)), tokenizer)
    for keys, end, space in [
        ({"template": "vanilla"}, "Answer:", "Ġ"),
        ({"template": "vanilla", "lang": "zh"}, "答案\N{FULLWIDTH COLON}", ""),
        ({}, "Answer:<|end|>\n<|start|>assistant\n", ""),
    ]:
        task = prepared(**mmlu, **keys, model_name_or_path=folder)
        subject = task.benchmark.subjects[0]
        ids, letters = task.prompt(subject, subject.questions[0], 2)
        assert tokenizer.decode(ids).endswith(end)
        assert letters == {tokens.index(space + letter): letter for letter in "ABCD"}


def test_a_split_without_answers_is_predicted_and_never_scored(evaluate, tmp_path, caplog):
    header, rows = ["id", "question", *"ABCD"], questions(4, 0)
    solved = [[*header, "answer", "explanation"], *([n, *r, ""] for n, r in enumerate(rows))]
    write_csv(tmp_path / "ceval/dev/logic_dev.csv", solved)
    write_csv(tmp_path / "ceval/val/logic_val.csv", solved)
    unsolved = [header, *([n, *row[:5]] for n, row in enumerate(rows))]
    write_csv(tmp_path / "ceval/test/logic_test.csv", unsolved)
    found = evaluate(task="ceval_test", task_dir=tmp_path, n_shot=1)
    assert found.scores == [{}] and len(found.choices["logic"]) == 4
    assert [path.name for path in found.folder.iterdir()] == ["results.json"]
    assert "written and not scored" in caplog.text
    usual = evaluate("val", task="ceval", task_dir=tmp_path, n_shot=1)
    assert usual.scores[0]["Average"]["count"] == 4 and usual.choices == found.choices


def test_options_that_look_like_missing_values_or_numbers_are_text(tmp_path, model_folder):
    rows = [["Which?", "None", "NA", "null", "007", "B"], ["1.0", "N/A", "nan", "1e3", "true", "d"]]
    write_csv(tmp_path / "mmlu/data/test/anatomy_test.csv", rows)
    (subject,) = prepared(
        task="mmlu", task_dir=tmp_path, model_name_or_path=model_folder
    ).benchmark.subjects
    assert [[q.text, *q.options] for q in subject.questions] == [row[:5] for row in rows]
    assert [q.answer for q in subject.questions] == ["B", "D"]


def test_a_zip_gives_what_its_folder_does(evaluate, mmlu, tmp_path):
    shutil.make_archive(tmp_path / "zipped/mmlu/mmlu", "zip", mmlu["task_dir"] / "mmlu")
    expected = evaluate(**mmlu)
    for number, place in enumerate(["zipped", "zipped/mmlu/mmlu.zip"]):
        found = evaluate(f"z{number}", **mmlu | {"task_dir": tmp_path / place})
        assert (found.choices, found.scores) == (expected.choices, expected.scores)


def test_a_users_file_has_any_number_of_options(evaluate, tmp_path):
    rows = [
        {"question": "a?", "choices": ["x", "y", "z"], "answer": 2},
        {"question": "b?", "choices": list("uvwxyz"), "answer": "F"},
        {"question": "c?", "choices": ["yes", "no"], "answer": "no"},
    ]
    table = [["Question", *"ABCDEF", "Answer"]]
    for row, letter in zip(rows, "CFB", strict=True):
        table.append([row["question"], *(row["choices"] + [""] * 6)[:6], letter])
    first = evaluate(task=tiny.write_rows(tmp_path / "quiz.jsonl", rows))
    second = evaluate("csv", task=write_csv(tmp_path / "quiz.csv", table))
    assert (first.choices, first.scores) == (second.choices, second.scores)
    right = sum(a == b for a, b in zip(first.choices["quiz"].values(), "CFB", strict=True))
    assert first.scores[0]["Average"]["mean"] == pytest.approx(100 * right / 3)


def test_a_long_question_loses_shots_first_and_is_counted(evaluate, mmlu, caplog):
    rows = questions(3, 0)
    rows[1][0], rows[2][0] = "x" * 300, "y" * 900
    write_csv(mmlu["task_dir"] / "mmlu/data/test/anatomy_test.csv", rows)
    found = evaluate(**mmlu, subjects="anatomy")
    lost = [(each["lost_shots"], each["is_truncated"]) for each in found.records]
    assert lost == [(False, False), (True, False), (True, True)]
    assert found.scores[0]["Average"]["count"] == 3
    assert "2 of 3 questions were too long" in caplog.text


@pytest.mark.parametrize(
    "rows, keys, message",
    [
        ([["q", *"wxyz", "A"], ["r", *"wxyz", ""]], {}, "has no answer, and other"),
        ([["q", *"wxyz", "A"], ["r", *"wxyz", "E"]], {}, "give one of A, B, C, D"),
        (None, {"subjects": "anatomie"}, "The nearest: anatomy"),
        (None, {"split": "validation"}, "no files of the split val"),
        (None, {"split": "dev"}, "shots come from that split"),
        (None, {"task": "mmluu"}, "There is no task mmluu"),
        (None, {"eval_dataset": "rows.jsonl"}, "and not both"),
    ],
)
def test_bad_input_is_refused_with_its_cause(evaluate, mmlu, rows, keys, message):
    if rows:
        write_csv(mmlu["task_dir"] / "mmlu/data/test/anatomy_test.csv", rows)
    with pytest.raises(UserError, match=message):
        evaluate(**mmlu | keys)


def test_results_never_replace_others(evaluate, mmlu):
    evaluate(**mmlu, max_samples=1)
    with pytest.raises(UserError, match="not an empty folder"):
        evaluate(**mmlu)


def test_the_real_benchmarks_are_read_whole(real_data, model_folder):
    for task, counts in {
        "mmlu": {"anatomy": 135, "astronomy": 152, "philosophy": 311, "sociology": 201},
        "ceval": {"computer_network": 19, "high_school_geography": 19},
        "cmmlu": {"agronomy": 169, "logical": 123},
    }.items():
        keys = {"task": task, "task_dir": real_data / "evaluation"}
        found = prepared(**keys, model_name_or_path=model_folder).benchmark
        assert {each.id: len(each.questions) for each in found.subjects} == counts
        assert found.has_answers and all(len(each.shots) == 5 for each in found.subjects)


def test_models_are_compared_question_by_question(evaluate, mmlu, model_folder, tmp_path):
    other = tiny.save_model(tmp_path / "other", tiny.nudged(0.2))
    found = evaluate(**mmlu, model_name_or_path=[model_folder, other])
    answers = [row[5] for number in range(3) for row in questions(7 + number, number)]
    scores = []
    for path in sorted(found.folder.glob("*/results.json")):
        chosen = [x for each in json.loads(path.read_text()).values() for x in each.values()]
        scores.append(100.0 * torch.tensor([a == b for a, b in zip(chosen, answers, strict=True)]))
    differences = scores[1] - scores[0]
    mean, margin = differences.mean().item(), 2.0687 * differences.std().item() / 24**0.5
    second = found.scores[1]["Average"]
    assert margin > 0
    assert [second[key] for key in ("difference", "low", "high")] == pytest.approx(
        [mean, mean - margin, mean + margin], abs=0.01
    )
    assert f"{second['low']:+.2f}" in (found.folder / "report.txt").read_text()


@pytest.mark.parametrize(
    "count, t", [(2, 12.706), (3, 4.303), (4, 3.182), (11, 2.228), (121, 1.98)]
)
def test_the_interval_has_students_t_from_the_tables(count, t):
    found = summarise([float(n) for n in range(count)], [0.0] * count)
    assert (found["high"] - found["difference"]) / found["stderr"] == pytest.approx(t, rel=0.01)


def test_bleu_and_rouge_on_cases_worked_by_hand():
    found = bleu_and_rouge("a b c d", "a b x d")
    assert [found[f"rouge-{n}"] for n in "12l"] == pytest.approx([75, 100 / 3, 75], abs=1e-4)
    # Of the character n-grams, 6 of 7, 4 of 6, 2 of 5 and 1 of 4 are in the label.
    assert found["bleu-4"] == pytest.approx(100 * (6 / 7 * 4 / 6 * 2 / 5 * 1 / 4) ** 0.25)
    assert set(bleu_and_rouge("", "a lamp").values()) == {0}
    assert bleu_and_rouge("今天天气很好", "今天天气很好") == pytest.approx(
        dict.fromkeys(found, 100)
    )
    assert bleu_and_rouge(*[" ".join(map(str, range(1100)))] * 2)["rouge-l"] == pytest.approx(100)


def test_answers_are_written_and_scored_by_labels_functions_and_models(
    evaluate, classifier_folder, tmp_path, caplog
):
    rows = [row | {"bonus": n} for n, row in enumerate(tiny.sft_rows(3))]
    rows.append({"instruction": "x" * 600, "output": "y", "bonus": 9})
    code = "def extra(completions, bonus, **_):\n    return [float(each) for each in bonus]\n"
    found = evaluate(
        eval_dataset=tiny.write_rows(tmp_path / "rows.jsonl", rows),
        reward_funcs=f"{own_code(tmp_path, code)}:extra",
        reward_model=classifier_folder,
        max_new_tokens=8,
        do_sample=False,
    )
    text = (found.folder / "generated_predictions.jsonl").read_text()
    *lines, too_long = map(json.loads, text.split("\n")[:-1])
    model, tokenizer = tiny.make_model(), tiny.make_tokenizer()
    for row, line in zip(rows, lines, strict=False):
        ids = tiny.greedy(model, tokenizer(line["prompt"]).input_ids, 8, eos_token_id=[2, 4])
        assert row["instruction"] in line["prompt"] and line["label"] == row["output"]
        assert line["predict"].strip() == tokenizer.decode(ids, skip_special_tokens=True).strip()
    (scores,) = found.scores
    assert scores["rewards/extra"] == pytest.approx({"mean": 1, "stderr": 3**-0.5, "count": 3})
    (by_model,) = (v for k, v in scores.items() if k.startswith("rewards/") and "extra" not in k)
    assert scores["reward"]["mean"] == pytest.approx(1 + by_model["mean"])
    assert scores["bleu-4"]["count"] == 3
    assert "error" in too_long and "1 of 4 rows lack a score" in caplog.text


def asked_from(tmp_path, rows):
    (config,) = load_eval_configs(
        {"model_name_or_path": "unread", "task": tiny.write_rows(tmp_path / "own.jsonl", rows)}
    )
    return load_benchmark(config).subjects


@pytest.mark.parametrize(
    ("rows", "letters", "warns"),
    [
        ([(["the", "a", "an"], "a"), (["the", "a", "an"], "an")], "BC", False),
        ([([1, 2, 3, 4], 2), ([10, 20, 30], 30)], "BC", False),
        ([([1, 2, 3, 4], 2), ([10, 20, 30], 0)], "CA", False),
        ([(["O", "A", "B"], "A"), (["O", "A", "B"], "C")], "AC", False),
        ([([1, 2, 3, 4], 2)], "C", True),
    ],
)
def test_the_whole_file_says_how_an_answer_is_read(rows, letters, warns, tmp_path, caplog):
    rows = [{"question": "?", "choices": options, "answer": answer} for options, answer in rows]
    (subject,) = asked_from(tmp_path, rows)
    assert "".join(each.answer for each in subject.questions) == letters
    assert ("also an option" in caplog.text) == warns


def test_a_question_keeps_its_passage_and_its_category(tmp_path):
    row = {"question": "Who?", "choices": ["x", "y"], "answer": "A", "context": "It was x."}
    rows = [row | {"category": name} for name in ("one", "two", "two")]
    subjects = asked_from(tmp_path, rows)
    assert {each.info.category: len(each.questions) for each in subjects} == {"one": 1, "two": 2}
    assert subjects[0].questions[0].text == "It was x.\n\nWho?"
    with pytest.raises(UserError, match="one subject, in two categories"):
        asked_from(tmp_path, [each | {"subject": "same"} for each in rows])


def test_a_question_is_never_asked_without_its_image(tmp_path):
    row = {"question": "Who?", "choices": ["x", "y"], "answer": "A", "images": [], "video": False}
    assert asked_from(tmp_path, [row])
    with pytest.raises(UserError, match="it has an image"):
        asked_from(tmp_path, [row | {"image_1": {"path": "x.png"}}])


def test_a_folder_of_several_archives_is_refused(tmp_path, model_folder):
    for name in ("one.zip", "two.zip"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"several archives: one\.zip, two\.zip"):
        prepared(task=tmp_path, model_name_or_path=model_folder)
