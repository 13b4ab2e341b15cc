"""An exported GGUF is the trained model in llama.cpp, or the export fails and leaves nothing."""

import shutil
from dataclasses import replace

import gguf
import psutil
import pytest
import torch
import transformers

from raytune_llm import UserError
from raytune_llm.data.chat.patches import with_default_tools
from raytune_llm.models.gguf import architectures, vocabulary
from raytune_llm.models.gguf.comparison import partial_characters
from raytune_llm.models.gguf.llama_cpp import CONVERTER, LlamaCpp
from tests.support import tiny
from tests.support.chats import template_in
from tests.support.families import FAMILIES
from tests.support.llama_cpp import (
    CHATML,
    PREFIX,
    ROWS,
    make_model,
    make_tokenizer,
    needs_llama_cpp,
)

HELLO = [{"role": "user", "content": "Hello <new> there"}]
_ROPE = {"rope_theta": 500.0, "factor": 4.0}
_STRETCHED = _ROPE | {"original_max_position_embeddings": 128}
_LLAMA3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA3 = {
    "num_hidden_layers": 6,
    "head_dim": 8,
    "query_pre_attn_scalar": 8,
    "sliding_window": 16,
    "rope_parameters": {
        "full_attention": _ROPE | {"rope_type": "linear"},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_QWEN35 = FAMILIES["qwen3_5"].config["text_config"] | {"vocab_size": ROWS}
# Each architecture, with one of the tokenizers.
CASES = [
    ("llama", "llama-bpe", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    ("llama", "smollm", {"attention_bias": True, "mlp_bias": True}),
    ("mistral", "tekken", {"sliding_window": None, "head_dim": 32}),
    ("qwen2", "qwen2", {"rope_parameters": _STRETCHED | {"rope_type": "yarn"}}),
    ("qwen3", "dbrx", {"head_dim": 32}),
    ("qwen3_5_text", "qwen35", _QWEN35),
    ("gemma3_text", "gemma", _GEMMA3),
]


@pytest.fixture(autouse=True)
def _only_the_given_llama_cpp(monkeypatch):
    which = shutil.which
    hidden = (CONVERTER, "llama-server", "llama-quantize")
    monkeypatch.setattr(shutil, "which", lambda n, **k: None if n in hidden else which(n, **k))
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE", "gemma")  # a user's own, for another model
    yield
    assert not [each for each in psutil.Process().children() if each.name() == "llama-server"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = make_model(tie_word_embeddings=True)
    return tiny.save_model(tmp_path_factory.mktemp("base"), model, make_tokenizer())


@pytest.fixture
def checked(export):
    return lambda model, kind="f32", **keys: export(
        model, kind, export_gguf=kind, llama_cpp_dir=PREFIX, **keys
    )


def assert_same(figures):
    assert figures["gguf_agreement"] > 0.97 and figures["gguf_gap"] < 0.01


@needs_llama_cpp
@pytest.mark.parametrize(("architecture", "splits", "changes"), CASES, ids=[c[1] for c in CASES])
def test_each_architecture_and_tokenizer_is_itself_in_llama_cpp(
    checked, tmp_path, architecture, splits, changes
):
    tokenizer = make_tokenizer(splits, adds_bos=splits in ("llama-bpe", "gemma"))
    model = make_model(architecture, **changes)
    folder, figures = checked(tiny.save_model(tmp_path / "base", model, tokenizer))
    assert_same(figures)
    assert splits == "tekken" or "combining marks" not in (folder / "README.md").read_text()


@needs_llama_cpp
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "mistral3"])
def test_a_multimodal_model_leaves_its_tower_behind(checked, vision_family, tmp_path, name):
    model = transformers.AutoModelForImageTextToText.from_pretrained(vision_family(name))
    model.resize_token_embeddings(ROWS, mean_resizing=False)
    folder, figures = checked(tiny.save_model(tmp_path / "base", model, make_tokenizer("gpt-2")))
    assert_same(figures)
    assert "takes no images" in (folder / "README.md").read_text()


@needs_llama_cpp
def test_a_lora_with_an_added_token_talks_and_stops_as_in_transformers(train, checked, base):
    run = train("sft", model_name_or_path=base, add_tokens="<new>", default_system="Be brief.")
    folder, figures = checked(run, "f16")
    assert_same(figures)
    assert checked(run, "q8_0")[1]["gguf_agreement"] > 0.8

    # Without export's own comparison.
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert tokenizer.convert_tokens_to_ids("<new>") in prompt
    banned = partial_characters(template_in(folder), ROWS)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = tiny.greedy(model, prompt, 12, suppress_tokens=banned)
    with LlamaCpp.find(str(PREFIX)).serving(folder / "model-f16.gguf", 256) as server:
        text = server.post("/apply-template", messages=HELLO)["prompt"]
        assert server.post("/tokenize", content=text, add_special=True)["tokens"] == prompt
        asked = {"prompt": text, "temperature": 0, "n_predict": 12, "return_tokens": True}
        bans = [[id, False] for id in banned]
        assert server.post("/completion", logit_bias=bans, **asked)["tokens"] == expected
        for stop in (tiny.EOS, tiny.END):
            reply = server.post("/completion", logit_bias=[[stop, 1000]], **asked)
            assert (reply["stop_type"], reply["tokens"]) == ("eos", [stop])


@needs_llama_cpp
def test_other_types_come_from_llama_quantize(checked, base):
    folder, figures = checked(base, "q5_0")
    assert [file.name for file in folder.glob("*.gguf")] == ["model-q5_0.gguf"]
    kinds = {each.tensor_type.name for each in gguf.GGUFReader(folder / "model-q5_0.gguf").tensors}
    assert "Q5_0" in kinds and figures["gguf_gap"] > 0.01
    with pytest.raises(UserError, match="has no type q7_z"):
        checked(base, "q7_z")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("template", "keys"),
    [
        (CHATML + "{{ 'Hm' if enable_thinking }}", {}),
        (CHATML + "{{ 'No' if enable_thinking is false }}", {"enable_thinking": False}),
        (CHATML.replace("m.content", "m.content[0].text"), {"default_system": "Be brief."}),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), {}),
        (CHATML + "{{ '<think>' if add_generation_prompt }}", {"enable_thinking": False}),
        (CHATML, {"template": "alpaca"}),
        (with_default_tools(CHATML, lists=True, calls=True), {}),
    ],
    ids=[
        "no thinking",
        "thinking off",
        "typed parts",
        "no system",
        "think prefix",
        "named",
        "tools",
    ],
)
def test_a_patched_template_gives_our_prompts(checked, tmp_path, template, keys):
    folder = tiny.save_model(tmp_path / "base", make_model(), make_tokenizer(template=template))
    folder, figures = checked(folder, **keys)
    assert_same(figures)
    assert "With tools" not in (folder / "README.md").read_text()


@needs_llama_cpp
@pytest.mark.parametrize("fault", ["other prompts", "does not stop at <.close.>", "log-probs"])
def test_a_wrong_file_is_an_error_and_leaves_nothing(checked, base, tmp_path, monkeypatch, fault):
    if fault == "other prompts":
        monkeypatch.setitem(vocabulary._PRE_TOKENIZERS, ((vocabulary._QWEN2,), False), "dbrx")
    elif fault == "log-probs":
        unpermuted = replace(architectures.ARCHITECTURES["llama"], weight=lambda c, n, w: w)
        monkeypatch.setitem(architectures.ARCHITECTURES, "llama", unpermuted)
    else:
        monkeypatch.setattr(vocabulary, "_STOPPING_ROLES", ("eos", "padding"))
    with pytest.raises(UserError, match=fault):
        checked(base)
    assert not list(tmp_path.iterdir())


def test_without_llama_cpp_the_files_are_written_and_called_unchecked(export, base, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight.detach())  # the config is tied
    untied = tiny.save_model(tmp_path / "untied", model, make_tokenizer(adds_bos=True))
    folder, figures = export(untied, export_gguf="F32", default_system='Say """{{ hi }}.')
    assert "gguf_gap" not in figures and "not checked" in (folder / "README.md").read_text()
    tensors = {each.name: each.data for each in gguf.GGUFReader(folder / "model-f32.gguf").tensors}
    assert (tensors["output.weight"] == model.lm_head.weight.detach().numpy()).all()
    text = (folder / "Modelfile").read_text()
    assert text.startswith("FROM ./model-f32.gguf\n") and text.count('"""') == 2
    assert r'{{ "<|open|>system\nSay \"\"\"{{ hi }}.<|close|>\n<|open|>user\n" }}' in text
    assert 'PARAMETER stop "<|close|>"\nPARAMETER stop "<done>"\n' in text
    assert "<go>" not in text  # Ollama adds it


def test_the_modelfile_has_only_what_ollama_reads_as_it_is_written(export, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(odd := 'x"\nSYSTEM y', special_tokens=True)
    model = make_model()
    model.generation_config.eos_token_id = [tiny.EOS, tokenizer.convert_tokens_to_ids(odd)]
    base = tiny.save_model(tmp_path / "base", model, tokenizer)
    folder, _ = export(base, export_gguf="f16", default_system="好\u3000a\xa0b")
    lines = (folder / "Modelfile").read_text().split("\n")
    assert all(map(str.isprintable, lines)) and r"好\U00003000a\U000000a0b" in lines[2]
    assert 'PARAMETER stop "<done>"' in lines and "SYSTEM" not in "".join(lines)
    assert "PARAMETER temperature 0" in lines

    model.generation_config.update(do_sample=True, top_p=0.5)
    base = tiny.save_model(tmp_path / "samples", model, tokenizer)
    text = (export(base, "sampled", export_gguf="f16")[0] / "Modelfile").read_text()
    assert "PARAMETER temperature 1\nPARAMETER top_k 0\nPARAMETER top_p 0.5\n" in text


def test_a_template_that_numbers_its_turns_gets_no_modelfile(export, base):
    folder, _ = export(base, export_gguf="bf16", template="chatglm2")
    assert not (folder / "Modelfile").exists()
    assert "no Modelfile" in (folder / "README.md").read_text()


@pytest.mark.parametrize(
    ("architecture", "changes", "keys", "message"),
    [
        ("phi", {}, {}, "and not phi.\n.*llama_cpp_dir"),
        ("llama", {"hidden_act": "relu"}, {}, "hidden_act: relu"),
        ("llama", {}, {"rope_scaling": "dynamic"}, "RoPE scaling of the type dynamic"),
        ("llama", {}, {"export_gguf": "q4_k_m"}, "needs llama-quantize"),
        ("llama", {}, {"export_gguf": "iq2_xs"}, "importance matrix"),
        ("llama", {}, {"export_gguf": "../8"}, "a llama.cpp type such as"),
        ("llama", {}, {"llama_cpp_dir": "nowhere"}, "has none of"),
    ],
)
def test_what_cannot_be_converted_is_refused_before_any_work(
    export, tmp_path, monkeypatch, architecture, changes, keys, message
):
    model = make_model(architecture, **changes)
    folder = tiny.save_model(tmp_path / "base", model, make_tokenizer())
    monkeypatch.delattr("raytune_llm.models.export._merge")
    with pytest.raises(UserError, match=message):
        export(folder, **{"export_gguf": "f16"} | keys)


def test_an_unknown_tokenizer_is_refused(export, model_folder):
    with pytest.raises(UserError, match="how its tokenizer splits"):
        export(model_folder, export_gguf="f16")


def test_a_checkouts_converter_comes_first_and_its_file_gets_our_stops(export, base, tmp_path):
    """No current package has the converter, so a script with its arguments stands in."""
    (checkout := tmp_path / "checkout").mkdir()
    (checkout / CONVERTER).write_text(
        "import sys, gguf\n"
        "writer = gguf.GGUFWriter(sys.argv[sys.argv.index('--outfile') + 1], 'theirs')\n"
        "writer.add_eos_token_id(7), writer.add_chat_template('old')\n"
        "writer.write_header_to_file(), writer.write_kv_data_to_file()\n"
        "writer.write_tensors_to_file()"
    )
    folder, _ = export(base, export_gguf="f16", llama_cpp_dir=checkout)
    (file,) = folder.glob("*.gguf")
    found = {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items()}
    assert found["general.architecture"] == "theirs" and found["tokenizer.chat_template"] == CHATML
    assert [found[f"tokenizer.ggml.{r}_token_id"] for r in ("eos", "eot")] == [tiny.EOS, tiny.END]

    (checkout / CONVERTER).write_text("raise NotImplementedError('unknown pre-tokenizer')")
    folder, _ = export(base, "ours", export_gguf="f16", llama_cpp_dir=checkout)
    assert "built-in writer" in (folder / "README.md").read_text()
    other = tiny.save_model(tmp_path / "phi", make_model("phi"), make_tokenizer())
    with pytest.raises(UserError, match="NotImplementedError: unknown pre-tokenizer"):
        export(other, "neither", export_gguf="f16", llama_cpp_dir=checkout)
