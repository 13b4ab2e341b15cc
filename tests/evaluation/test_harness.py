"""lm-eval's tasks in `eval`, in this process. The oracle is lm-eval's own `hf` backend."""

import json
import os
import random
import socket
import threading
from statistics import fmean

import peft
import pytest
import uvicorn
import yaml

import raytune_llm
from raytune_llm import UserError
from raytune_llm.config.load import load_eval_configs
from raytune_llm.evaluation import token_job
from raytune_llm.evaluation.comparison import Comparison
from raytune_llm.generation.model_runner import ModelRunner
from tests.support import tiny
from tests.support.serving import serve

lm_eval = pytest.importorskip("lm_eval")
WORDS = ["lamp", "red", "a", "b", "天气", "stone", "7", "river"]
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_choice": "options",
    "doc_to_target": "label",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}, {"metric": "exact_match"}],
    "num_fewshot": 2,
}
WRITE = {
    "output_type": "generate_until",
    "generation_kwargs": {"until": ["e", "<|start|>", "\n"], "max_gen_toks": 12},
    "metric_list": [{"metric": "exact_match"}, {"metric": "chrf"}],
    "num_fewshot": 1,
}
TASKS = {
    "pick": CHOICE,
    "letter": CHOICE | {"doc_to_choice": list("ABCDEFGH")},
    "write": WRITE,
    "prefilled": WRITE | {"gen_prefix": "It is "},
    "next": {"output_type": "loglikelihood", "doc_to_text": "", "num_fewshot": 0},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_target": "text", "num_fewshot": 0},
}
ALL = ",".join(TASKS)


def write_task(folder, name, **keys):
    files = {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}
    usual = {"task": name, "dataset_path": "json", "test_split": "test", "fewshot_split": "train"}
    usual |= {"dataset_kwargs": {"data_files": files, "cache_dir": str(folder / ".cache")}}
    usual |= {"doc_to_text": "Q: {{question}}\nA:", "doc_to_target": "answer"}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(usual | keys))
    return folder / f"{name}.yaml"


def write_rows(folder):
    rng = random.Random(0)

    def row():
        options = rng.sample(WORDS, 3)
        question, text = (" ".join(rng.choices(WORDS, k=count)) for count in (4, 40))
        found = {"question": question, "options": options, "label": rng.randrange(3)}
        return found | {"answer": options[0], "text": text}

    for split in ("train", "test"):
        tiny.write_rows(folder / f"{split}.jsonl", [row() for _ in range(6)])
    return folder


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = write_rows(tmp_path_factory.mktemp("tasks"))
    for name, keys in TASKS.items():
        write_task(folder, name, **keys)
    write_task(folder, "pick_too", **CHOICE | {"num_fewshot": 0})
    group = {"group": "both", "task": ["pick", "pick_too"]}
    group["aggregate_metric_list"] = [{"metric": "acc", "weight_by_size": False}]
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder


@pytest.fixture(autouse=True)
def no_environment_report(monkeypatch):
    """lm-eval's own runs take seconds to list the installed packages."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)


def by_lm_eval(tasks, names, backend="hf", model_args=None, **keys):
    manager = lm_eval.tasks.TaskManager(include_path=tasks, include_defaults=False)
    keys |= {"tasks": names.split(","), "task_manager": manager, "bootstrap_iters": 0}
    found = lm_eval.simple_evaluate(backend, model_args, **keys)
    samples = [{"task": name} | each for name, own in found["samples"].items() for each in own]
    return found["results"], json.loads(json.dumps(samples, default=float))


def by_hf(tasks, names, folder, model_args=(), **keys):
    model_args = {"pretrained": str(folder), "dtype": "float32", **dict(model_args)}
    return by_lm_eval(tasks, names, "hf", model_args, device="cpu", **keys)


def samples_in(folder):
    return list(map(json.loads, (folder / "samples.jsonl").read_bytes().splitlines()))


def responses(samples):
    def flat(value):
        return [x for each in value for x in flat(each)] if isinstance(value, list) else [value]

    return {(s["task"], s["doc_id"], n): x for s in samples for n, x in enumerate(flat(s["resps"]))}


def assert_same(ours, theirs):
    ours, theirs = responses(ours), responses(theirs)
    assert ours.keys() == theirs.keys() and len(ours) >= 6
    pairs = {key: (value, theirs[key]) for key, value in ours.items()}
    assert not {key: (a, b) for key, (a, b) in pairs.items() if a != pytest.approx(b, abs=2e-3)}


def assert_same_figures(scores, results):
    expected = {
        f"{name}/{key.removesuffix(',none')}": value
        for name, own in results.items()
        for key, value in own.items()
        if "," in key and "_stderr" not in key
    }
    assert {name: each["mean"] for name, each in scores.items()} == pytest.approx(expected, 1e-3)


def test_hf_our_server_and_eval_agree_on_each_question(evaluate, tasks, model_folder):
    results, expected = by_hf(tasks, ALL, model_folder)
    found = evaluate(task=ALL, task_dir=tasks)
    assert_same(samples_in(found.folder), expected)
    assert_same_figures(found.scores[0], results)
    assert len({each["resps"][0][0] for each in expected if each["task"] == "write"}) > 2

    server = uvicorn.Server(uvicorn.Config(serve(model_folder).app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/completions"
        keys = {"model": "base", "base_url": url, "tokenizer": model_folder, "max_length": 512}
        try:
            _, served = by_lm_eval(tasks, ALL, "local-completions", keys | {"max_retries": 1})
        finally:
            server.should_exit = True
            thread.join()
    assert_same(served, expected)


@pytest.mark.parametrize("multiturn", [True, False])
def test_a_chat_template_and_bos_are_applied_as_by_hf(evaluate, tasks, tmp_path, multiturn):
    tokenizer = tiny.make_tokenizer("{{ bos_token }}" + tiny.CHATML, adds_bos=True)
    model = tiny.make_model()
    model.generation_config.update(eos_token_id=[tiny.END, tiny.EOS], repetition_penalty=1.3)
    folder = tiny.save_model(tmp_path / "model", model, tokenizer)
    keys = {"apply_chat_template": True, "fewshot_as_multiturn": multiturn}
    keys |= {"system_instruction": "Be brief.", "fewshot_random_seed": 7}
    _, expected = by_hf(tasks, ALL, folder, num_fewshot=3, **keys)
    found = evaluate(task=ALL, task_dir=tasks, model_name_or_path=folder, n_shot=3, **keys)
    assert_same(samples_in(found.folder), expected)


@pytest.mark.parametrize("architecture", ["gpt2", "lfm2"])
def test_a_full_context_is_truncated_as_by_hf(evaluate, tasks, tmp_path, caplog, architecture):
    """GPT-2 has no position beyond its last, and LFM2's cache holds recurrent states."""
    model = tiny.make_model(architecture, max_position_embeddings=48)
    folder = tiny.save_model(tmp_path / "model", model, tiny.make_tokenizer(adds_bos=True))
    _, expected = by_hf(tasks, ALL, folder)
    found = evaluate(task=ALL, task_dir=tasks, model_name_or_path=folder, prefill_chunk_size=7)
    assert_same(samples_in(found.folder), expected)
    assert "were too long" in caplog.text


def test_the_choices_of_a_question_share_its_context(evaluate, tasks, monkeypatch):
    computed, run = [], ModelRunner.run

    def counting(runner, batch):
        computed.extend(len(each.chunk.ids) for each in batch)
        return run(runner, batch)

    monkeypatch.setattr(ModelRunner, "run", counting)
    found = evaluate(task=tasks / "pick.yaml")
    pairs = (pair for each in samples_in(found.folder) for pair in each["arguments"])
    assert 0 < sum(computed) < 0.6 * sum(len("".join(pair).encode()) for pair in pairs)


def test_an_adapter_is_compared_and_only_means_get_intervals(
    evaluate, tasks, model_folder, tmp_path
):
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    base = type(tiny.make_model()).from_pretrained(model_folder)
    peft.get_peft_model(base, lora).save_pretrained(adapter := tmp_path / "adapter")
    names = "both,write,roll"
    found = evaluate(task=names, task_dir=tasks, model_name_or_path=[model_folder, adapter])
    before, first = by_hf(tasks, names, model_folder)
    after, second = by_hf(tasks, names, model_folder, {"peft": str(adapter)})
    assert_same(samples_in(found.folder / "2-adapter"), second)
    assert_same_figures(scores := found.scores[1], after)

    pairs = zip(first, second, strict=True)
    differences = [b["acc"] - a["acc"] for a, b in pairs if a["task"] == "pick"]
    assert scores["pick/acc"]["difference"] == pytest.approx(fmean(differences))
    assert scores["pick/acc"]["low"] is not None
    for name in ("both/acc", "write/chrf", "roll/byte_perplexity"):
        task, metric = name.split("/")
        change = after[task][f"{metric},none"] - before[task][f"{metric},none"]
        assert scores[name]["difference"] == pytest.approx(change, rel=1e-2)
        assert [scores[name][key] for key in ("stderr", "low", "high")] == [None] * 3


def test_a_group_that_weights_by_size_is_a_mean_over_its_questions(evaluate, tmp_path):
    write_task(write_rows(tmp_path), "six", **CHOICE)
    (inner := tmp_path / "inner").mkdir()
    write_task(write_rows(inner), "four", **CHOICE | {"num_fewshot": 0})
    rows = (inner / "test.jsonl").read_bytes().splitlines(keepends=True)
    (inner / "test.jsonl").write_bytes(b"".join(rows[:4]))
    group = {"group": "ten", "task": ["six", "four"]}
    group["aggregate_metric_list"] = [{"metric": "acc", "weight_by_size": True}]
    (tmp_path / "ten.yaml").write_text(yaml.safe_dump(group))
    found = evaluate(task=tmp_path / "ten.yaml")
    share = found.choices["results"]["ten"]["acc,none"]  # lm-eval's own
    expected = {"mean": share, "stderr": (share * (1 - share) / 9) ** 0.5, "count": 10}
    assert 0 < share < 1 and found.scores[0]["ten/acc"] == pytest.approx(expected)


def test_generation_keys_override_the_tasks_own(evaluate, tasks, model_folder):
    keys = {"max_gen_toks": 5, "until": ["7"]}
    _, expected = by_hf(tasks, "write", model_folder, gen_kwargs=keys)
    found = evaluate(task="write", task_dir=tasks, max_new_tokens=5, gen_kwargs={"until": "7"})
    assert_same(samples_in(found.folder), expected)
    with pytest.raises(UserError, match="up to 1024 tokens"):  # given, though it is the default
        evaluate("long", task="write", task_dir=tasks, max_new_tokens=1024)
    with pytest.raises(UserError, match="`typical_p`, which the sampler lacks"):
        evaluate("odd", task="write", task_dir=tasks, gen_kwargs={"typical_p": 0.5})


def test_repeats_are_sampled_apart_and_follow_the_seed(evaluate, tmp_path):
    task = write_task(write_rows(tmp_path), "again", **WRITE, repeats=4)
    runs = [
        responses(samples_in(evaluate(f"out{n}", task=task, temperature=1, seed=seed).folder))
        for n, seed in enumerate((1, 1, 2))
    ]
    assert runs[0] == runs[1] != runs[2]
    assert len(set(runs[0].values())) > 12


@pytest.mark.parametrize(("own", "expected"), [(0.2, 0.2), (0.0, 1.0)])
def test_top_p_keeps_a_tasks_temperature_and_cut_answers_are_counted(
    evaluate, tmp_path, monkeypatch, caplog, own, expected
):
    def work(items):
        assert {(each["temperature"], each["top_p"]) for each in items} == {(expected, 0.9)}
        return [{"ids": [9] * min(number, 4)} for number in range(len(items))]

    monkeypatch.setattr(token_job, "_start", lambda *_: work)
    keys = {"until": ["e"], "max_gen_toks": 4, "temperature": own, "do_sample": own > 0}
    task = write_task(write_rows(tmp_path), "warm", **WRITE | {"generation_kwargs": keys})
    evaluate(task=task, top_p=0.9)
    assert "2 of 6 completions reached `max_new_tokens`" in caplog.text


def test_only_what_follows_the_reasoning_is_scored(evaluate, tasks, monkeypatch):
    ids = tiny.make_tokenizer().encode("one\ntwo<|start|> 42\nQ")
    monkeypatch.setattr(token_job, "_start", lambda *_: lambda items: [{"ids": ids}] * len(items))
    found = evaluate(task="write", task_dir=tasks, think_end_token="<|start|>")
    assert set(responses(samples_in(found.folder)).values()) == {"42"}


def prepare(model_folder, tmp_path, **keys):
    keys |= {"model_name_or_path": model_folder, "save_dir": tmp_path / "out"}
    return Comparison.prepare(load_eval_configs(keys)).tasks[model_folder]


def test_a_folder_or_a_groups_file_stands_for_its_tasks(tasks, model_folder, tmp_path):
    for task, expected in {
        tasks: {*TASKS, "pick_too"},
        tasks / "both.yaml": {"pick", "pick_too"},
        (tasks / "next.yaml", tasks / "roll.yaml"): {"next", "roll"},
    }.items():
        assert set(prepare(model_folder, tmp_path, task=task).suite.tasks) == expected


def test_our_own_benchmarks_keep_their_names(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "evaluation/piqa/test").mkdir(parents=True)
    (tmp_path / "gsm8k").mkdir()
    (tmp_path / "a,b.csv").touch()
    ours = ("mmlu", "CEval_val", "cmmlu", "piqa", "absent.jsonl", "a,b.csv")
    for task in (*ours, "lm_eval:mmlu", "lm_eval:piqa", "mmlu_pro", "gsm8k", "gsm8k,ifeval"):
        (config,) = load_eval_configs({"model_name_or_path": model_folder, "task": task})
        assert config.benchmark.is_for_harness == (task not in ours)
    with pytest.raises(UserError, match="write lm_eval:mmlu"):
        load_eval_configs({"model_name_or_path": model_folder, "task": "gsm8k,mmlu"})
    monkeypatch.setattr("raytune_llm.config.option.is_installed", lambda _: False)
    with pytest.raises(UserError, match=r"pip install 'raytune-llm\[lm-eval\]'"):
        load_eval_configs({"model_name_or_path": model_folder, "task": "gsm8k"})


def test_a_task_that_cannot_run_is_refused_before_weights_load(
    evaluate, tasks, tmp_path, monkeypatch
):
    monkeypatch.setattr(token_job, "load_sampler", lambda *_, **__: pytest.fail("It loaded."))
    (tmp_path / "bad.yaml").write_text("task: [")
    for task, message in {
        write_task(tmp_path, "no_data", **WRITE): r"Cannot load the task .*no_data.*\.jsonl",
        tmp_path / "bad.yaml": "not valid YAML",
        tmp_path / "absent.yaml": "absent.yaml",
        "both,pick": "has pick twice",
    }.items():
        with pytest.raises(UserError, match=message):
            evaluate(task=task, task_dir=tasks)


def test_a_task_whose_scoring_raises_keeps_its_responses(evaluate, tmp_path, model_folder):
    (tmp_path / "scoring.py").write_text("def score(doc, results):\n    return doc['absent']\n")
    file = write_task(write_rows(tmp_path), "write", **WRITE)
    _, expected = by_hf(tmp_path, "write", model_folder)
    file.write_text(f"{file.read_text()}process_results: !function scoring.score\n")
    with pytest.raises(UserError, match=r"cannot score .* KeyError: 'absent'") as error:
        evaluate(task=file)

    assert "scoring.py, line 2" in str(error.value) and "out/samples.jsonl" in str(error.value)
    kept = samples_in(tmp_path / "out")
    assert_same(kept, expected)
    for key in ("doc", "arguments"):
        assert [each[key] for each in kept] == [each[key] for each in expected]


def test_a_models_code_runs_only_with_consent(evaluate, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_ALLOW_CODE_EVAL", raising=False)
    task = write_task(write_rows(tmp_path), "code", **WRITE, unsafe_code=True)
    for keys in ({"task": task}, {"task": "code", "task_dir": tmp_path}):
        with pytest.raises(UserError, match="set `confirm_run_unsafe_code: true`"):
            evaluate(**keys)
    unmarked = write_task(tmp_path, "prompt_robustness_math_algebra", **WRITE)
    with pytest.raises(UserError, match="set `confirm_run_unsafe_code: true`"):
        evaluate(task=unmarked)
    (scores,) = evaluate(task=task, confirm_run_unsafe_code=True).scores
    assert scores["code/exact_match"]["count"] == 6 and "HF_ALLOW_CODE_EVAL" not in os.environ


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.xdist_group("ray")
def test_two_replicas_give_the_results_of_hf(cluster, tasks, model_folder, tmp_path):
    keys = {"model_name_or_path": model_folder, "torch_dtype": "float32", "max_num_seqs": 2}
    raytune_llm.evaluate(**keys, task=ALL, task_dir=tasks, num_workers=2, save_dir=tmp_path / "out")
    assert_same(samples_in(tmp_path / "out"), by_hf(tasks, ALL, model_folder)[1])
