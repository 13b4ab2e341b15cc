"""Each template that TRL ships, against what plain transformers renders with it."""

import re
from typing import Any, NamedTuple

import jinja2
import pytest
import transformers

from raytune_llm.data.chat.load import as_trained, save_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.tokenizer import TokenizerSource
from raytune_llm.data.chat.turns import between_turns
from raytune_llm.hub.repo import Repo
from raytune_llm.openai_api.schema import ChatRequest
from tests.support.chats import (
    WEATHER,
    call,
    encode_row,
    result,
    speaker_of,
    template_in,
    text_of,
    trained_runs,
    turns,
)
from tests.support.stock import STOCK_NAMES, stock_tokenizer

# One of each kind: a thought that the prompt opens, closes or leaves out, with markers of its own
# or none; tools in the template's format, in ours, or in both; and content only as a list.
SUBSET = {
    *("deepseekv3", "gemma3", "gemma4_v7", "gemma4_v10", "glm4_7", "gptoss", "inkling", "lfm2"),
    *("llama3_1_v2", "nemotron_3_nano", "olmo3_think", "qwen3_8", "smolvlm"),
}
LONG = 50_000  # tokens: some templates have a long system text, and here a token is a byte

# Read from the templates, by the start of their names: what a model writes before an answer without
# reasoning, where the finished turn does not continue the prompt and so cannot show that.
EMPTY_THOUGHTS = {
    "deepseek_r1_distill|deepseekv3$|olmo3_think": "\n</think>\n\n",
    "glm4_7|glm5$|lfm2_2_5_v3|nemotron_3_(5_lightning|ultra)": "</think>",
    "nemotron_3_(nano|super)": "\n</think>\n",
    "laguna(_v2)?$": "\n\n</think>\n",
    "gemma4_v([6-9]|10)": "",
}
# The markers around reasoning, if they are not `<think>` and `</think>`.
THOUGHT_MARKERS = {
    "gemma4|diffusion_gemma": ("<|channel>thought", "<channel|>"),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|>"),
    "inkling": ("<|content_thinking|>", "<|end_message|>"),
    "mistral_(large|medium)": ("[THINK]", "[/THINK]"),
    "muse": ("to=self<|message|>", "<|eom|>"),
}
READS_ONLY_PARTS = "idefics|llava_next|smolvlm$"
TAKES_ARGUMENTS_AS_TEXT = "deepseekv3(_v[2456])?$"


def look_up(table, name, default=None):
    return next((value for start, value in table.items() if re.match(start, name)), default)


class Stock(NamedTuple):
    name: str
    original: Any  # the tokenizer, with the template as TRL has it
    saved: Any  # the one that a run with tools saves
    template: ChatTemplate

    def render(self, messages, asks, tools=None, tokenizer=None, **kwargs):
        if not tokenizer and re.match(READS_ONLY_PARTS, self.name):
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        if re.match(TAKES_ARGUMENTS_AS_TEXT, self.name):
            messages = [m | call('{"city": "Oslo"}') if "tool_calls" in m else m for m in messages]
        return (tokenizer or self.original).apply_chat_template(
            messages, tools, add_generation_prompt=asks, tokenize=False, **kwargs
        )

    def trained(self, messages, tools=None, tokenizer=None, shown=None, **kwargs):
        """The prompt and the text of each trained turn, once the prompt has been checked.

        `shown` is the messages in the form that the template reads, if that is another.
        """
        row = {"messages": messages, "tools": tools, "chat_template_kwargs": kwargs}
        (example,), notes = encode_row(self.template, row, cutoff_len=LONG)
        ends = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
        found = []
        for end, (context, ids) in zip(ends, trained_runs(example), strict=True):
            prompt = self.render((shown or messages)[:end], True, tools, tokenizer, **kwargs)
            assert context == self.original.encode(prompt, add_special_tokens=False)
            asked = ChatRequest(
                messages=messages[:end], tools=tools or [], chat_template_kwargs=kwargs
            )
            assert speaker_of(self.template).chat(asked).requests[0].prompt == context
            assert [id in self.template.stop_ids for id in ids] == [False] * (len(ids) - 1) + [True]
            found.append((prompt, text_of(self.template, ids[:-1])))
        return found, notes

    @property
    def modes(self):
        """Thinking as the template has it, and switched if it can be."""
        usual = self.render(turns("q"), True)
        switch = "thinking" if re.match("deepseekv3_v[56]", self.name) else "enable_thinking"
        others = [{switch: True}, {switch: False}]
        return [{}, *(each for each in others if self.render(turns("q"), True, **each) != usual)]


@pytest.fixture(
    scope="module",
    params=[
        name if name in SUBSET else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in STOCK_NAMES
    ],
)
def stock(request, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("stock"), stock_tokenizer(request.param)
    tokenizer.save_pretrained(folder / "base")
    template = template_in(folder / "base")
    source = TokenizerSource(Repo(str(folder / "base")))
    save_template(as_trained(template, None), source, folder / "run")
    saved = transformers.AutoTokenizer.from_pretrained(folder / "run")
    return Stock(request.param, tokenizer, saved, template)


def test_a_plain_answer_is_what_the_template_writes_after_the_prompt(stock):
    messages = turns("Hi", "Hello.", "Bye?", "Bye, then.")
    for kwargs in stock.modes:
        found, notes = stock.trained(messages, **kwargs)
        assert not notes
        for end, (prompt, text) in zip((1, 3), found, strict=True):
            finished = stock.render(messages[: end + 1], False, **kwargs)
            answer = messages[end]["content"]
            if finished.startswith(prompt):
                assert finished.startswith(prompt + text)
                assert answer in text
            elif kwargs == {"thinking": True}:
                assert text == "</think>" + answer
            else:
                assert text.rstrip() == look_up(EMPTY_THOUGHTS, stock.name) + answer


def test_a_system_text_is_in_each_prompt_once(stock):
    messages = turns("Hi", "Hello.", "Bye?", "Bye.", system="Be brief.")
    has_no_system_turn = stock.name in ("gemma", "mistral", "mistral_v3")
    found, _ = stock.trained(messages, tokenizer=stock.saved if has_no_system_turn else None)
    assert [(prompt + text).count("Be brief.") for prompt, text in found] == [1, 1]


@pytest.mark.parametrize("is_inline", [False, True], ids=["field", "inline"])
def test_reasoning_stands_between_the_templates_own_markers(stock, is_inline):
    start, end = look_up(THOUGHT_MARKERS, stock.name, ("<think>", "</think>"))
    messages = turns("Hi", "Hello.", "Bye?", "Bye.")
    with_fields = [dict(each) for each in messages]
    for index, idea in ((1, "First idea"), (3, "Next idea")):
        with_fields[index] |= {"reasoning_content": idea, "thinking": idea}
        inline = {"content": f"<think>{idea}</think>{messages[index]['content']}"}
        messages[index] |= inline if is_inline else {"reasoning_content": idea}
    shown = None if start == "<think>" else with_fields  # to such a model, `<think>` is foreign
    for kwargs in stock.modes:
        is_off = kwargs.get("enable_thinking") is False  # which also takes it out of earlier turns
        found, notes = stock.trained(messages[: 2 if is_off else 4], shown=shown, **kwargs)
        cases = [("Hi", "First idea", "Hello."), ("Bye?", "Next idea", "Bye.")]
        for (prompt, text), (question, idea, answer) in zip(found, cases, strict=False):
            turn = prompt.rpartition(question)[2] + text
            assert start == "<think>" or "think>" not in text
            if prompt.rstrip().endswith(end):
                assert (text.strip(), list(notes)) == (answer, ["reasoning left out"])
                continue
            pattern = rf"{re.escape(start)}\s*{idea}\s*{re.escape(end)}.*{answer}"
            assert re.search(pattern, turn, re.DOTALL)
            assert (turn.count(start), text.partition(answer)[0].count(end), notes) == (1, 1, {})


@pytest.mark.parametrize(
    "thought", [{}, {"reasoning_content": "An idea"}], ids=["plain", "thought"]
)
def test_tools_are_shown_and_calls_are_trained_and_results_are_not(stock, thought):
    asking, answer = call({"city": "Oslo"}) | thought, turns("", "It is cold.")[1] | thought
    messages = [*turns("Rain?"), asking, result("Sleet"), answer, *turns("Thanks", "Any time.")]
    capabilities = stock.template.capabilities
    is_own = not (capabilities.default_list or capabilities.default_calls)
    for kwargs in stock.modes:
        if thought and kwargs.get("enable_thinking") is False:
            continue
        found, notes = stock.trained(messages, [WEATHER], None if is_own else stock.saved, **kwargs)
        (prompt, called), (after_result, answered), _ = found
        assert "The weather in a city." in prompt
        assert re.search("weather.+city.+Oslo", called, re.DOTALL)
        assert re.search("Oslo.+Sleet", after_result, re.DOTALL)
        assert "It is cold." in answered
        assert "Sleet" not in called + answered
        assert ("tools in the default format" in notes) != is_own
        if thought and "reasoning left out" not in notes:
            assert called.count("An idea") == answered.count("An idea") == 1
        if is_own:
            finished = stock.render(messages[:2], False, [WEATHER], **kwargs)
            assert called.partition("weather")[2] in finished


def test_pairs_and_online_prompts_start_from_the_same_prompt(stock):
    chosen = {"role": "assistant", "content": "Yes.", "reasoning_content": "An idea"}
    sides = [chosen, {"role": "assistant", "content": "No."}]
    for kwargs in stock.modes:
        alone = [stock.trained([*turns("Well?"), side], **kwargs)[0][0] for side in sides]
        row = {"prompt": turns("Well?"), "chosen": sides[:1], "rejected": sides[1:]}
        for kind in ("prompt", "pair"):
            (example,), _ = encode_row(
                stock.template, row | {"chat_template_kwargs": kwargs}, kind, cutoff_len=LONG
            )
            assert text_of(stock.template, example.groups[0].prompt) == alone[0][0]
        texts = [text_of(stock.template, side.ids[:-1]) for side in example.groups[0].completions]
        assert texts == [text for _, text in alone]


def test_a_reward_model_reads_the_finished_conversation(stock):
    row = {"prompt": "Well?", "chosen": "Yes.", "rejected": "No."}
    (example,), _ = encode_row(stock.template, row, "scored pair", cutoff_len=LONG)
    (group,) = example.groups
    text = text_of(stock.template, group.prompt + group.completions[0].ids)
    if re.match("glm", stock.name):  # its stop token starts the next turn
        text = text.removesuffix("<|user|>")
    assert text == stock.render(turns("Well?", "Yes."), False)


def test_a_call_may_follow_both_reasoning_and_content(stock):
    asking = call({"city": "Oslo"}) | {"reasoning_content": "An idea", "content": "One moment."}
    asked = ChatRequest(messages=[*turns("Rain?"), asking, result("Sleet")], tools=[WEATHER])
    prompt = text_of(stock.template, speaker_of(stock.template).chat(asked).requests[0].prompt)
    assert re.search("Oslo.+Sleet", prompt, re.DOTALL)
    if stock.name.startswith("gptoss"):  # its template takes only one of the two
        assert "An idea\n\nOne moment." in prompt


def test_a_result_of_a_call_that_is_only_text_is_never_left_out(stock):
    if re.match("gptoss|muse_spark", stock.name):  # these refuse it
        return
    asking, stray = turns("Rain?", "Action: weather"), {"role": "tool", "content": "Sleet"}
    messages = [*asking, stray, turns("", "It is cold.")[1]]
    (example,), notes = encode_row(stock.template, {"messages": messages}, cutoff_len=LONG)
    *_, (context, _) = trained_runs(example)
    (request,), *_ = speaker_of(stock.template).chat(ChatRequest(messages=messages[:-1]))
    assert request.prompt == context
    for ids in (context, between_turns(stock.template, asking, [stray], []).ids):
        assert text_of(stock.template, ids).count("Sleet") == 1
    if "tool result given as the user's" in notes:
        assert "Sleet" not in stock.render(messages[:-1], True)
        as_user = stock.render(turns("Rain?", "Action: weather", "Sleet"), True)
        assert text_of(stock.template, context) == as_user


def test_a_rollout_does_not_repeat_the_end_of_the_models_call(stock):
    history = [*turns("Rain?"), call({"city": "Oslo"})]
    (example,), _ = encode_row(stock.template, {"messages": history}, cutoff_len=LONG)
    ((_, sampled),) = trained_runs(example)
    ids = between_turns(stock.template, history, [result("Sleet")], []).ids
    served = stock.render([*history, result("Sleet")], True, tokenizer=stock.saved)
    written = text_of(stock.template, sampled[:-1]).rpartition("Oslo")[2]
    rest = served.rpartition("Oslo")[2].removeprefix(written)
    stop = text_of(stock.template, sampled[-1:])
    assert text_of(stock.template, ids) == rest.removeprefix(stop)


def test_a_tool_needs_only_a_name(stock):
    bare = {"name": "weather"}
    full = bare | {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": bare}]
    (request,), *_ = speaker_of(stock.template).chat(ChatRequest(messages=turns("q"), tools=tools))
    try:
        expected = stock.render(turns("q"), True, tools, stock.saved)
    except (TypeError, jinja2.TemplateError):
        expected = stock.render(turns("q"), True, [tools[0] | {"function": full}], stock.saved)
    assert text_of(stock.template, request.prompt) == expected
