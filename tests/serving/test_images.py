"""Images after training: the routes, `ChatModel`, the terminal, `infer` and `eval`, without Ray.

The oracle is the checkpoint's own processor, and transformers' `generate`.
"""

import asyncio
import base64
import io
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import numpy as np
import openai
import peft
import PIL.Image
import pytest
import torch
import transformers

import raytune_llm
from raytune_llm import UserError, cli
from raytune_llm.config.load import load_eval_configs, load_infer_config, load_serve_config
from raytune_llm.data.groups import Completion, Group
from raytune_llm.evaluation.generation import GenerationTask
from raytune_llm.generation.completions_client import CompletionsClient
from raytune_llm.generation.protocol import Request
from raytune_llm.models.vision import VisionTower
from raytune_llm.openai_api.images import read_request
from raytune_llm.openai_api.schema import ChatRequest
from raytune_llm.serving.batch import prepare_infer
from raytune_llm.serving.registry import ModelSources, in_memory
from raytune_llm.terminal import _printable
from tests.support import tiny
from tests.support.chats import WEATHER, call
from tests.support.seeing import (
    about,
    answer_of,
    asking,
    own_greedy,
    own_log_probs,
    own_model,
    showing,
    uri_of,
)
from tests.support.serving import CPU, serve
from tests.support.vision import SIZES, image_of, own_inputs, picture

TOKENS = 6
KEYS = {"torch_dtype": "float32", "max_new_tokens": TOKENS, "temperature": 0}
RED, GREEN, WIDE = image_of(0), image_of(1), image_of(2, SIZES[1])
QUESTION = "<image>What is it?"


def ask(api, messages, model="base", **fields):
    fields = {"max_tokens": TOKENS, "temperature": 0} | fields
    return api.openai.chat.completions.create(model=model, messages=messages, **fields)


def said(api, messages, model="base"):
    return ask(api, messages, model).choices[0].message.content


@pytest.fixture(scope="module")
def folder(vision_family):
    return str(vision_family("qwen3_vl"))


@pytest.fixture(scope="module")
def adapters(folder, tmp_path_factory):
    """`idle` has layers in the tower that training on text has left at zero."""
    root, found = tmp_path_factory.mktemp("adapters"), {}
    text = r".*language_model.*_proj"
    for name, targets in {"text": text, "tower": f"{text}|.*qkv", "idle": f"{text}|.*qkv"}.items():
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        torch.manual_seed(1)
        settings = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        network = peft.get_peft_model(model, settings)
        for key, weight in network.named_parameters():
            if name == "idle" and "qkv.lora_B" in key:
                weight.data.zero_()
        network.save_pretrained(root / name)
        found[name] = str(root / name)
    return found


@pytest.fixture(scope="module")
def api(folder, adapters):
    return serve(folder, adapters=adapters, torch_dtype="float32")


def test_a_response_to_an_image_is_the_models_own(api, folder):
    messages = [asking(QUESTION, RED)]
    reply = ask(api, about(RED), n=2, logprobs=True, extra_body={"return_token_ids": True})
    prompt = own_inputs(folder, messages)["input_ids"][0].tolist()
    assert (reply.prompt_token_ids, reply.usage.prompt_tokens) == (prompt, len(prompt))
    ids = own_greedy(own_model(folder), folder, messages, TOKENS)
    log_probs = own_log_probs(own_model(folder), folder, messages, ids).tolist()
    for choice in reply.choices:
        assert choice.token_ids == ids
        assert [t.logprob for t in choice.logprobs.content] == pytest.approx(log_probs, abs=1e-4)

    chunks = ask(api, about(GREEN), stream=True, extra_body={"return_token_ids": True})
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed == answer_of(folder, [asking(QUESTION, GREEN)]) != answer_of(folder, messages)


def test_responses_and_tokenize_take_images(api, folder):
    messages = [asking(QUESTION, RED)]
    image = {"type": "input_image", "image_url": uri_of(RED.read()), "detail": "auto"}
    turn = {"role": "user", "content": [image, {"type": "input_text", "text": "What is it?"}]}
    reply = api.openai.responses.create(
        model="base", input=[turn], max_output_tokens=TOKENS, temperature=0
    )
    assert reply.output_text == answer_of(folder, messages)
    tokens = api.post("/tokenize", json={"messages": about(RED)}).json()["tokens"]
    assert tokens == own_inputs(folder, messages)["input_ids"][0].tolist()


def test_images_may_come_in_later_turns_and_tool_results(api, folder):
    calling = call({"city": "Oslo"})
    result = showing(uri_of(WIDE.read()), role="tool", text="A map.")
    answer = {"role": "assistant", "content": "Rain."}
    given = [*about(RED), calling, result, answer, *about(GREEN)]
    own = [asking(QUESTION, RED), calling, asking("<image>A map.", WIDE) | {"role": "tool"}, answer]
    own.append(asking(QUESTION, GREEN))
    reply = ask(api, given, tools=[WEATHER], extra_body={"return_token_ids": True})
    inputs = own_inputs(folder, own, tools=[WEATHER])
    assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
    row = own_model(folder).generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0]
    assert reply.choices[0].token_ids == row[-TOKENS:].tolist()


def test_an_adapter_sees_the_image_unless_it_changes_the_tower(api, folder, adapters):
    messages, text = [asking(QUESTION, RED)], [asking("What is it?")]
    for name in ("text", "idle"):
        own = answer_of(folder, messages, adapters[name])
        assert said(api, about(RED), name) == own and own not in ("", answer_of(folder, messages))
    with pytest.raises(openai.BadRequestError, match="changes the vision tower"):
        said(api, about(RED), "tower")
    assert said(api, text, "tower") == answer_of(folder, text, adapters["tower"])

    alone = raytune_llm.ChatModel(model_name_or_path=adapters["tower"], **KEYS)
    own = answer_of(folder, messages, adapters["tower"])
    assert alone.chat(about(RED))[0].response_text == own


def test_an_adapter_that_was_trained_on_other_sizes_gets_no_image(folder, adapters, tmp_path):
    shutil.copytree(adapters["text"], small := tmp_path / "small")
    shutil.copytree(
        folder, small, ignore=shutil.ignore_patterns("model*", "config.json"), dirs_exist_ok=True
    )
    file = small / "preprocessor_config.json"
    size = {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"size": size}))

    def prompt(name, **keys):
        keys |= {"model_name_or_path": folder, "adapters": {"small": str(small)}}
        found = ModelSources.find(load_serve_config(keys | {"served_model_name": "base"}))
        processor = found.processors(in_memory)[name]
        return processor.chat(ChatRequest(messages=about(RED))).requests[0].prompt

    with pytest.raises(UserError, match="images of other sizes"):
        prompt("small")
    assert prompt("small", image_max_pixels=64 * 64) == prompt("base", image_max_pixels=64 * 64)


def test_the_server_opens_no_path_and_fetches_no_url(api, tmp_path):
    requested = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested.append(self.path)
            self.send_error(404)

    picture(0).save(file := tmp_path / "red.png")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in (str(file), file.as_uri(), f"http://127.0.0.1:{server.server_port}/red.png"):
            for message in (showing(name), asking(QUESTION, name)):
                with pytest.raises(openai.BadRequestError, match="send the image as `data:"):
                    said(api, [message])
        server.shutdown()
    assert not requested


def test_token_ids_cannot_stand_for_an_image(api, folder):
    processor = ModelSources.find(load_serve_config({"model_name_or_path": folder})).processors
    (request,), *_ = next(iter(processor(in_memory).values())).chat(
        ChatRequest(messages=about(RED))
    )
    seen = ask(api, about(RED), extra_body={"return_token_ids": True})  # it is cached now
    with pytest.raises(openai.BadRequestError, match="an id that no token has"):
        api.openai.completions.create(model="base", prompt=list(map(int, request.prompt)))

    fields = {"max_tokens": TOKENS, "temperature": 0, "extra_body": {"return_token_ids": True}}
    blind = api.openai.completions.create(model="base", prompt=seen.prompt_token_ids, **fields)
    assert blind.choices[0].token_ids != seen.choices[0].token_ids


def test_a_photo_passes_and_a_request_over_a_limit_never_reaches_the_tower(api, monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(3000, 4000, 3), dtype=np.uint8)
    PIL.Image.fromarray(noise).save(photo := io.BytesIO(), "JPEG")
    assert photo.tell() > 2**22
    assert ask(api, [showing(uri_of(photo.getvalue()))]).usage.completion_tokens == TOKENS

    monkeypatch.setattr(VisionTower, "features", tower := Mock())
    PIL.Image.new("1", (6000, 6000)).save(blank := io.BytesIO(), "PNG")
    red, large = uri_of(RED.read()), uri_of(blank.getvalue())
    for message, status, cause in [
        (showing(*[red] * 129), 400, "128 images at most"),
        (showing(large, large), 400, "64,000,000 pixels in all"),
        (showing(*[uri_of(image_of(0, (192, 192)).read())] * 128), 400, "context_length_exceeded"),
        (showing(uri_of(b"not a picture")), 400, "broken image"),
        (showing(uri_of(bytes(28 * 2**20))), 413, "more than 37,748,736 bytes"),
        (showing(red, text=uri_of(photo.getvalue())), 413, "Apart from images"),
        (showing(red, role="assistant"), 400, "image in an answer"),
    ]:
        reply = api.post("/v1/chat/completions", json={"messages": [message]})
        assert reply.status_code == status and cause in reply.text
    tower.assert_not_called()


def test_text_does_not_wait_for_the_images_of_others():
    """More of them wait than asyncio has threads."""
    may_go_on = threading.Event()

    def slow(access):
        image = access.load(RED.read())
        assert may_go_on.wait(10)
        return image

    async def main():
        waiting = asyncio.gather(*(read_request(slow, None, 10**6) for _ in range(40)))
        await asyncio.sleep(0.1)
        assert await asyncio.wait_for(read_request(lambda _: "text", None, 10**6), 5) == "text"
        may_go_on.set()
        assert await waiting == [RED] * 40

    asyncio.run(main())


def test_a_model_that_cannot_see_serves_text_and_says_why(folder, model_folder, tmp_path):
    shutil.copytree(folder, broken := tmp_path / "broken")
    (broken / "preprocessor_config.json").write_text('{"image_processor_type": "Unknown"}')
    api, text = serve(str(broken), torch_dtype="float32"), [asking("What is it?")]
    assert said(api, text) == answer_of(folder, text)
    with pytest.raises(openai.BadRequestError, match="Cannot load the processor") as refused:
        said(api, about(RED))
    assert str(tmp_path) not in str(refused.value)
    with pytest.raises(openai.BadRequestError, match="it has no vision tower"):
        said(serve(model_folder), [showing(uri_of(b"it is never decoded"))])


def test_a_reward_model_scores_the_image(vision_family, classifier_folder, tmp_path):
    folder = vision_family("gemma3")
    shutil.copytree(folder, tmp_path, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    torch.manual_seed(0)
    loader = transformers.AutoModelForSequenceClassification
    model = loader.from_pretrained(folder, num_labels=1, dtype=torch.float32)
    model.save_pretrained(tmp_path)
    answer = {"role": "assistant", "content": "A square."}
    body = {"messages": [[*about(each), answer] for each in (RED, GREEN)]}
    inputs = (own_inputs(folder, [asking(QUESTION, each), answer]) for each in (RED, GREEN))
    own = [model(**each).logits.item() for each in inputs]
    scores = serve(str(tmp_path)).post("/v1/score/evaluation", json=body).json()["scores"]
    assert scores == pytest.approx(own, abs=1e-4) and abs(own[0] - own[1]) > 1e-3

    refused = serve(classifier_folder).post("/v1/score/evaluation", json=body)
    assert refused.status_code == 400 and "reward model takes only text" in refused.text


def test_chat_model_takes_an_image_in_any_form(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(0).save("red.png")
    model = raytune_llm.ChatModel(model_name_or_path=folder, **KEYS)
    own = answer_of(folder, [asking(QUESTION, RED)])
    for image in (picture(0), "red.png", tmp_path / "red.png", RED.read(), uri_of(RED.read())):
        parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is it?"}]
        assert model.chat([asking(parts)])[0].response_text == own
        assert "".join(model.stream_chat("What is it?", images=[image])) == own
    both = "Is <image> like <image>?"
    (response,) = model.chat(both, images=[picture(0), WIDE.read()])
    assert response.response_text == answer_of(folder, [asking(both, RED, WIDE)])
    for images, cause in [
        ([picture(0)] * 3, "3 images for 2"),
        (["red.png", "blue.png"], "no file"),
        (["http://127.0.0.1:1/red.png"], "No URL is fetched"),
    ]:
        with pytest.raises(UserError, match=cause):
            model.chat(both, images=images)


def test_the_terminal_attaches_a_file_to_the_next_message(folder, tmp_path, monkeypatch, capsys):
    picture(0).save(file := tmp_path / "a red.png")
    lines = ["/image nowhere.png", f"/image '{file}'", "What is it?", "And now?"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    cli.main(["chat", f"--model_name_or_path={folder}", *(f"{k}={v}" for k, v in KEYS.items())])
    out, err = capsys.readouterr()
    first = answer_of(folder, messages := [asking(QUESTION, RED)])
    messages += [{"role": "assistant", "content": first}, asking("And now?")]
    shown = [part.partition("\n\nUser: ")[0] for part in out.split("Assistant: ")[1:]]
    assert shown == [_printable(first), _printable(answer_of(folder, messages))]
    assert "no file `nowhere.png`" in err


@pytest.fixture
def rows(tmp_path):
    picture(0).save(tmp_path / "red.png")
    given = ["red.png", uri_of(GREEN.read()), base64.b64encode(WIDE.read()).decode(), "gone.png"]
    rows = [{"prompt": QUESTION, "images": [each]} for each in given] + [{"prompt": "Hello"}]
    return tiny.write_rows(tmp_path / "rows.jsonl", rows)


def records_of(job):
    return job.start(CPU)(json.loads(json.dumps(list(job.items()))))


def test_infer_answers_about_each_rows_images_and_writes_no_pixels(folder, rows, tmp_path):
    keys = KEYS | {"model_name_or_path": folder, "dataset": rows, "output_file": tmp_path / "out"}
    *seen, gone, text = records = records_of(prepare_infer(load_infer_config(keys))[0])
    own = [answer_of(folder, [asking(QUESTION, image)]) for image in (RED, GREEN, WIDE)]
    assert [each["predict"] for each in seen] == own and "missing image" in gone["error"]
    assert text["predict"] == answer_of(folder, [asking("Hello")])
    assert seen[0]["input"]["images"] == ["red.png"]
    assert max(len(json.dumps(each["input"])) for each in records) < 100


def test_evals_rewards_get_the_images(folder, rows, classifier_folder, tmp_path):
    code = "def width(images, **_):\n    return [sum(i.width for i in own) for own in images]"
    (tmp_path / "own.py").write_text(code)
    keys = KEYS | {"model_name_or_path": folder, "eval_dataset": rows}
    keys["reward_funcs"] = f"{tmp_path}/own.py:width"
    records = records_of(GenerationTask.of(*load_eval_configs(keys)))
    widths = [each.get("scores", {}).get("rewards/width") for each in records]
    assert widths == [96, 96, 160, None, 0]
    assert "<image: 96x96, 9 tokens><|vision_end|>What is it?" in records[0]["prompt"]

    for reward, cause in [(classifier_folder, "takes only text"), ("http://127.0.0.1:1", "server")]:
        with pytest.raises(UserError, match=f"line 1 has an image.*reward.*{cause}"):
            GenerationTask.of(*load_eval_configs(keys | {"reward_model": reward}))


def test_vllm_and_other_servers_are_never_sent_an_image(folder, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("raytune_llm.config.option.is_installed", lambda name: True)
    keys = {"model_name_or_path": folder, "infer_backend": "vllm"}
    with pytest.raises(UserError, match=r"line 1 has an image.*under vLLM"):
        prepare_infer(load_infer_config(keys | {"dataset": rows, "output_file": tmp_path / "out"}))
    sources, asked = ModelSources.find(load_serve_config(keys)), ChatRequest(messages=about(RED))
    (processor,) = sources.processors(in_memory).values()
    assert not sources.base.uses_towers
    with pytest.raises(UserError, match="under vLLM"):
        processor.chat(asked)

    ids = processor.template.prompt_ids([asking(QUESTION, RED)])
    client = CompletionsClient.__new__(CompletionsClient)
    client.server, client.model = Mock(), "base"
    with pytest.raises(UserError, match="cannot show it an image"):
        client.sample([Request(ids, 1)])
    with pytest.raises(UserError, match="cannot show it an image"):
        client.read([Group(ids, [Completion([1], [1.0])])], 0)
    client.server.json.assert_not_called()
