"""Which of an agent's calls go on from the sampled ids, under real chat templates."""

import pytest

from raytune_llm.data.chat.replies import Reply
from raytune_llm.data.groups import Example
from raytune_llm.generation.protocol import Sample
from raytune_llm.openai_api.schema import ChatRequest
from raytune_llm.rewards.trajectory import CompletionDecoder, Trajectory
from raytune_llm.rl.call_tree import CallTree, Context
from tests.support.chats import WEATHER, call, result, speaker_of, template_in, turns
from tests.support.replies import served, trained_ids
from tests.support.stock import stock_tokenizer

CALL = call({"city": "Rome"})
THOUGHT = CALL | {"reasoning_content": "Look it up."}


@pytest.fixture
def after_a_call(tmp_path):
    """A tree in which the model has thought and called a tool, and a way to render a next call."""

    def make(name, max_length=10_000):
        stock_tokenizer(name).save_pretrained(tmp_path)
        template = template_in(tmp_path)

        def rendered(*more, tools=(WEATHER,), **fields):
            asked = ChatRequest(messages=[*turns("Well?"), *more], tools=list(tools), **fields)
            read = speaker_of(template, is_trained=True).chat(asked)
            return Context(read.requests[0].prompt, read.conversation, read.forced)

        ids = trained_ids(template, THOUGHT, [WEATHER])
        texts, reader = served(template, ids, [WEATHER])
        tree = CallTree(Example([]), template, CompletionDecoder(template), max_length)
        tree.add(rendered(), Sample(ids, [0.0] * len(ids)), reader().read("".join(texts), True))
        return tree, rendered, Sample(ids, [0.0] * len(ids))

    return make


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}], ids=str)
@pytest.mark.parametrize("name", ["qwen3", "glm4moe"])
def test_the_model_sees_the_reasoning_that_the_client_dropped(after_a_call, name, fields):
    tree, rendered, _ = after_a_call(name)
    sent = call('{ "city":"Rome" }', id="other") | {"content": None, "refusal": None}
    asked = rendered(sent, result("Hot", "other"), **fields)
    expected = rendered(THOUGHT, result("Hot"), **fields).ids
    assert tree.continued(asked).ids == expected != asked.ids


def test_a_changed_conversation_is_rendered_anew(after_a_call):
    tree, rendered, _ = after_a_call("qwen3")
    for asked in [
        rendered(call({"city": "Oslo"}), result("Hot")),
        rendered(CALL | {"content": "Wait."}, result("Hot")),
        rendered(CALL | {"reasoning_content": "Guess."}, result("Hot")),
        rendered(CALL, result("Hot"), tools=[]),
        rendered(CALL, result("Hot"), chat_template_kwargs={"enable_thinking": False}),
    ]:
        assert tree.continued(asked) is asked


def test_so_is_one_that_fits_only_without_its_reasoning(after_a_call):
    length = len(after_a_call("qwen3")[1](THOUGHT, result("Hot")).ids)
    tree, rendered, _ = after_a_call("qwen3", length)
    assert len(tree.continued(rendered(CALL, result("Hot"))).ids) < length


def test_the_second_to_go_on_from_a_reply_has_it_as_context_only(after_a_call):
    tree, rendered, sample = after_a_call("qwen3")
    contexts = [tree.continued(rendered(CALL, result(text))) for text in ("Hot", "Cold")]
    for context in contexts:
        tree.add(context, sample, Reply(content="?"))
    tree.fill(episode := Trajectory(Example([])))
    assert [each.sequence for each in episode.branches[::-1]] == [
        each.ids + sample.ids for each in contexts
    ]
    assert [sum(each.weights) / len(sample.ids) for each in episode.branches] == [1, 2]
