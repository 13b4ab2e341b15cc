"""The UI without a browser or Ray."""

import ast
import runpy
import shlex
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import pytest

from raytune_llm.cli import main
from raytune_llm.config.commands import UiSettings
from raytune_llm.config.inputs import read_arguments
from raytune_llm.config.load import load_train_config
from raytune_llm.config.option import options_of
from raytune_llm.config.stages import STAGES
from raytune_llm.config.syntax import parse_yaml
from raytune_llm.errors import UserError
from raytune_llm.storage.location import Location
from raytune_llm.ui import app, markup, page
from raytune_llm.ui.fields import COMMON_KEYS, form_fields
from raytune_llm.ui.folders import AllowedFolders
from raytune_llm.ui.jobs import JobClient, RayJob
from raytune_llm.ui.rollouts import Query, RolloutLog
from raytune_llm.ui.run_views import metric_curves, render_results, render_summary
from raytune_llm.ui.runs import RunSnapshot, find_runs, trained_models
from raytune_llm.ui.submission import ENTRYPOINT, Submission
from raytune_llm.ui.text import read_other_keys, read_variables
from tests.support import tiny

AWKWARD = "007 'a' \"b\" $(touch x) `y` ${HOME}; no: #1 <script>alert(1)</script> 你好"


def every_field():
    for command in COMMON_KEYS:
        for stage in STAGES:
            for tuner in ("lora", "full", "freeze", "adalora", "ia3"):
                yield from form_fields(command, {"stage": stage, "finetuning_type": tuner}).values()


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    tiny.write_rows(tmp_path / "data" / "rows.jsonl", tiny.sft_rows(3))
    return AllowedFolders.of(UiSettings(saves_dir="saves"))


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("stage", STAGES)
def test_a_form_has_its_stages_settings_and_no_other(stage):
    known = options_of(STAGES[stage])
    tuners = next(each for each in known.values() if each.name == "finetuning_type")
    shown = {
        key
        for tuner in tuners.type.__args__
        for key in form_fields("train", {"stage": stage, "finetuning_type": tuner})
    }
    assert shown == {name for name, option in known.items() if option.repr}


def test_a_form_hides_what_its_stage_and_tuner_do_not_use():
    sft, dpo = (form_fields("train", {"stage": stage}) for stage in ("sft", "dpo"))
    assert "pref_beta" in dpo and "pref_beta" not in sft
    assert "lora_rank" in sft and "lora_rank" not in form_fields(
        "train", {"finetuning_type": "full"}
    )
    assert "hf_hub_token" not in sft


def test_every_common_key_is_a_setting():
    assert {key for keys in COMMON_KEYS.values() for key in keys} <= {e.key for e in every_field()}


def test_every_option_has_chinese_help():
    for entry in every_field():
        shown = page.option_help(entry.section, entry.option, "zh")
        assert not shown.isascii(), f"Add {entry.key} to raytune_llm/ui/zh.yaml."


def test_every_text_of_the_page_has_chinese():
    texts = set()
    for path in Path(page.__file__).parent.glob("*.py"):
        for call in (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Call)):
            if ast.unparse(call.func).split(".")[-1] in ("translate", "button", "labelled"):
                texts |= {each.value for each in call.args if isinstance(each, ast.Constant)}
    assert len(texts) > 20
    assert not [text for text in texts if page.translate(text, "zh").isascii()]


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_the_page_builds_in_each_language(lang, folders):
    built = app.build_app(UiSettings(lang=lang), JobClient())
    tabs = [block.label for block in built.blocks.values() if block.get_block_name() == "tabitem"]
    assert len(tabs) == 6
    assert all(title.isascii() == (lang == "en") for title in tabs)


def test_the_command_and_the_yaml_give_the_forms_config(stage_keys):
    keys = {key: str(value) for key, value in stage_keys["sft"].items()}
    keys |= {"default_system": f"-{AWKWARD}\nmore", "lora_target": ["q_proj", "v_proj"]}
    keys |= {"resources_per_worker": {"CPU": "1"}, "output_dir": "no"}
    submission = Submission("train", keys, {"NAME": AWKWARD})
    show = """raytune-llm() { printf '%s\\0' "$NAME" "$@"; }\n"""
    shell = subprocess.check_output(["bash", "-c", show + submission.as_command()], text=True)
    variable, command, *arguments, _ = shell.split("\0")

    assert (variable, command) == (AWKWARD, "train")
    wanted = load_train_config(keys)
    assert load_train_config(read_arguments(arguments)[1]) == wanted
    assert load_train_config(parse_yaml(submission.as_yaml())) == wanted
    assert load_train_config(read_other_keys(shlex.join(arguments))) == wanted


def test_secrets_are_not_shown():
    submission = Submission(
        "train", {"hf_hub_token": "s3cret", "stop_words": "</s>"}, {"HF_TOKEN": "s3cret"}
    )
    for shown in (submission.as_command(), submission.as_yaml()):
        assert "s3cret" not in shown
        assert "</s>" in shown


def test_a_secret_is_known_by_its_name_and_a_special_token_is_none():
    names = "PGPASSWORD", "DB_PASS", "JUDGE_APIKEY", "AZURE_STORAGE_CONNECTION_STRING"
    headers = dict.fromkeys(["Authorization", "x-api-key", "secret_key"], "s3cret")
    tokens = {"think_end_token": "</think>", "more": {"pad_token": "<pad>"}}
    keys = tokens | {"servers": [headers]}
    public = Submission("eval", keys, dict.fromkeys(names, "s3cret")).public
    assert public == Submission("eval", tokens | {"servers": [{}]})


def test_credentials_in_a_uri_or_a_nested_key_reach_only_the_job_itself(folders):
    uris = ["s3://KEY:s3cret@bucket/a.jsonl", "https://host/b.jsonl?token=s3cret"]
    keys = {"dataset": uris, "vllm_config": {"hf_token": "s3cret"}, "vllm_config.token": "s3cret"}
    variables = {"MLFLOW_TRACKING_URI": "https://me:s3cret@host", "ACCOUNT_KEY": "s3cret"}
    submission = folders.resolve(Submission("train", keys, variables))
    client = mock.Mock(list_jobs=list, get_job_logs=lambda id: " ".join(uris))
    id = JobClient(client).submit(submission)
    sent = dict(client.submit_job.call_args.kwargs)

    assert sent.pop("runtime_env")["env_vars"].items() >= submission.environment().items()
    for shown in (
        submission.as_command(),
        submission.as_yaml(),
        str(sent),
        JobClient(client).output(id),
    ):
        assert "s3cret" not in shown and "host/b.jsonl" in shown


def test_a_job_that_was_still_starting_is_stopped_again(monkeypatch):
    monkeypatch.setattr("time.sleep", mock.Mock(side_effect=[None] * 5))
    jobs = JobClient(client := mock.Mock())
    running = [RayJob("train-1", Submission("train", {}), "running")]
    monkeypatch.setattr(jobs, "_active", lambda: running * (client.stop_job.call_count < 2))
    jobs.stop_all()


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (read_other_keys, "just words"),
        (read_other_keys, "a: 1\na: 2"),
        (read_other_keys, "--system 'open"),
        (read_variables, "A=1 two words"),
        (read_variables, "A;B=1"),
    ],
)
def test_a_box_that_cannot_be_read_says_so(read, text):
    with pytest.raises(UserError, match=r"other keys|environment variable"):
        read(text)


def test_the_form_has_the_command_lines_error(stage_keys, capsys):
    keys = {key: str(value) for key, value in stage_keys["sft"].items()} | {"lora_rank": "many"}
    with pytest.raises(UserError) as error:
        Submission("train", keys).validate()
    with pytest.raises(SystemExit):
        main(["train", *(f"--{key}={value}" for key, value in keys.items())])
    assert str(error.value) in capsys.readouterr().err


def test_a_run_goes_into_the_saves_folder(folders, tmp_path):
    def folder(**keys):
        return folders.resolve(Submission("train", {"stage": "sft", **keys})).folder

    assert folder(output_dir="one") == folder(output_dir="saves/one") == f"{tmp_path}/saves/one"
    assert folder().startswith(f"{tmp_path}/saves/sft-")
    for outside in (str(tmp_path / "other"), "../other", "saves", "."):
        with pytest.raises(UserError, match="must be a folder in"):
            folder(output_dir=outside)


@pytest.mark.parametrize(
    "keys",
    [
        {"dataset": "private.jsonl"},
        {"dataset": "../private.jsonl"},
        {"dataset": "rows.jsonl,../private.jsonl"},
        {"dataset": "private.jsonl#2"},
        {"dataset": ["link.jsonl"]},
        {"dataset": "../priv*.jsonl"},
        {"dataset": "file://{}/private.jsonl"},
        {"dataset": "rows.jsonl", "eval_dataset": "{}/private.jsonl"},
        {"dataset": "rows.jsonl", "dataset_dir": "{}"},
        {"dataset": "rows.jsonl", "system": "private.txt"},
        {"sweep": {"space": {"dataset": ["rows.jsonl", "private.jsonl"]}}},
    ],
)
def test_no_file_is_read_from_outside_the_two_folders(keys, folders, tmp_path):
    for name in ("private.jsonl", "private.txt"):
        (tmp_path / name).write_text("{}")
    (tmp_path / "data" / "link.jsonl").symlink_to(tmp_path / "private.jsonl")
    keys = {k: v.format(tmp_path) if isinstance(v, str) else v for k, v in keys.items()}
    with pytest.raises(UserError, match="the UI reads only from"):
        folders.resolve(Submission("train", keys))


def test_data_in_its_folder_is_offered_and_read(folders, tmp_path):
    assert folders.datasets() == ["rows.jsonl"]
    keys = folders.resolve(Submission("train", {"dataset": ["rows.jsonl", "owner/name"]})).keys
    assert keys["dataset_dir"] == str(tmp_path / "data")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "example.invalid"])
def test_any_address_but_loopback_needs_a_password(host, monkeypatch):
    monkeypatch.delenv("RAYTUNE_LLM_UI_PASSWORD", raising=False)
    monkeypatch.setattr(app, "require_free_port", lambda *_: pytest.fail("it went on"))
    with pytest.raises(UserError, match="needs a password"):
        app.run_ui(UiSettings(host=host))


def test_text_stays_text():
    row = {AWKWARD: {AWKWARD: AWKWARD}}
    titled = markup.figures(AWKWARD, row), markup.log(AWKWARD, AWKWARD)
    for html in (markup.text(AWKWARD), markup.error(AWKWARD), markup.table([row]), *titled):
        assert AWKWARD in Parsed(html).text
        assert "script" not in Parsed(html).tags
    assert Parsed(markup.page(AWKWARD, AWKWARD)).tags == {"iframe"}


@pytest.mark.parametrize(
    "stage",
    [
        pytest.param(stage, marks=[pytest.mark.exhaustive] * (stage not in ("sft", "ppo")))
        for stage in STAGES
    ],
)
def test_a_stored_run_gives_its_config_back(stage, train, stage_keys):
    keys = {"max_steps": 1, "default_system": AWKWARD, "lora_target": "q_proj,v_proj"}
    keys["cutoff_len"] = 300  # the default is stored as the model's limit
    folder = train(stage, **keys)
    wanted = load_train_config(stage_keys[stage], keys, {"output_dir": folder})
    assert load_train_config(RunSnapshot(Location(str(folder)), None).submission().keys) == wanted


def test_the_runs_tab_shows_the_log_and_the_completions(train, tmp_path):
    folder = train("grpo", log_completions=True, logging_steps=1, max_steps=2)
    runs = find_runs(Location(str(tmp_path)), [])
    (run,) = runs.values()
    logged = [(each["current_steps"], each["loss"], str(folder)) for each in tiny.read_log(folder)]

    assert metric_curves(runs)["loss"] == logged
    assert "succeeded · step 2 of 2" in render_summary(run, run.records, "", "en")
    (rollouts := RolloutLog(run.folder)).refresh()
    assert rollouts.find(Query(step=2)).rollout_count == 15
    assert list(trained_models(Location(str(tmp_path)))) == [str(folder)]


def test_resume_submits_an_unfinished_run_again_without_overwriting_it(train, folders):
    folder = train("sft", "saves/run", max_steps=1, overwrite_output_dir=True)
    jobs = mock.Mock(listed=list, **{"submit.return_value": "train-1"})
    built = app.build_app(UiSettings(saves_dir="saves"), jobs)
    (resume,) = (each.fn for each in built.fns.values() if each.name == "_resume")
    assert "has finished" in str(resume(str(folder)).values()) and not jobs.submit.called

    (folder / "all_results.json").unlink()
    resume(str(folder))
    (submission,) = jobs.submit.call_args.args
    assert (submission.command, submission.folder) == ("train", str(folder))
    assert submission.keys["max_steps"] == "1" and "overwrite_output_dir" not in submission.keys


def test_a_submitted_export_is_run_by_the_jobs_entrypoint(train, folders, tmp_path, monkeypatch):
    keys = {"model_name_or_path": str(train("sft", max_steps=1)), "export_dir": "merged"}
    submission = folders.resolve(Submission("export", keys))
    submission.validate()
    for name, value in submission.environment().items():
        monkeypatch.setenv(name, value)
    runpy.run_module(ENTRYPOINT[-1], run_name="__main__")
    assert (tmp_path / "saves/merged/model.safetensors").exists()


def test_an_evaluations_report_is_shown(tmp_path):
    (tmp_path / "report.txt").write_text("Average: 50.00")
    run = RunSnapshot(Location(str(tmp_path)), None)
    assert (run.status, Parsed(render_results(run, "en")).text) == ("succeeded", "Average: 50.00")


def test_a_job_that_failed_shows_its_error(tmp_path):
    run = RunSnapshot(
        Location(str(tmp_path / "none")), RayJob("train-1", Submission("train", {}), "failed")
    )
    shown = Parsed(render_summary(run, [], "noise\nerror: <b> is no key.\n", "en")).text
    assert shown == "failed · train-1error: <b> is no key."


def test_demo_mode_is_a_switch():
    assert read_arguments(["--demo_mode", "port=1"])[1].keys() == {"demo_mode", "port"}


def test_a_nested_run_is_found(train, tmp_path):
    folder, saves = train("sft", "model/lora/sft", max_steps=1), Location(str(tmp_path))
    assert list(find_runs(saves, [])) == list(trained_models(saves)) == [str(folder)]


def test_an_evaluation_takes_llama_factorys_spellings(folders, tmp_path):
    (tmp_path / "data" / "mmlu.zip").touch()
    keys = folders.resolve(Submission("eval", {"task": "mmlu_test", "output_dir": "mine"})).keys
    folders = {"task_dir": f"{tmp_path}/data", "save_dir": f"{tmp_path}/saves/mine"}
    assert keys == {"task": "mmlu_test", **folders}


def test_a_run_has_not_ended_before_its_predictions(train):
    folder = train("sft", max_steps=1, val_size=2, predict_with_generate=True, max_new_tokens=2)
    (folder / "predict_results.json").unlink(missing_ok=True)
    assert RunSnapshot(Location(str(folder)), None).status == "unfinished"
    (folder / "predict_results.json").write_text("{}")
    assert RunSnapshot(Location(str(folder)), None).status == "succeeded"
