"""From an agent's calls to its episode's branches.

    call 1   S U          -> a      branch 1   S U a T b     a and b are trained
    call 2   S U a T      -> b      branch 2   S U a V c     only c is
    call 3   S U a V      -> c      branch 3   W d
    call 4   W            -> d

A call whose messages are an earlier call's, that call's reply, and more, goes on from the ids that
were sampled. Any other is rendered by the template, as `serve` would render it.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from raytune_llm.data.chat.escaping import unescape
from raytune_llm.data.chat.replies import Reply
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.turns import between_turns
from raytune_llm.data.groups import Example, Message
from raytune_llm.data.rows.shapes import Conversation
from raytune_llm.data.rows.turns import TurnReader
from raytune_llm.errors import BadRow
from raytune_llm.generation.protocol import Sample
from raytune_llm.rewards.trajectory import CompletionDecoder, Prompt, Trajectory


class _Turn(NamedTuple):
    """A reply that later calls may go on from."""

    conversation: Conversation  # its `prompt` ends with the reply, as the agent got it
    branch: Trajectory
    end: int  # in the branch's `ids`

    @property
    def is_last(self) -> bool:
        return self.end == len(self.branch.ids)


class Context(NamedTuple):
    """What one call is sampled from."""

    ids: list[int]
    conversation: Conversation
    forced: str  # the start of a tool call, with which `ids` end
    parent: _Turn | None = None


class CallTree:
    def __init__(
        self, row: Example, template: ChatTemplate, decoder: CompletionDecoder, max_length: int
    ) -> None:
        self._row, self._template, self._decoder = row, template, decoder
        self._max_length = max_length
        self._turns: list[_Turn] = []
        self._branches: list[Trajectory] = []  # the one with the latest reply is last

    def continued(self, rendered: Context) -> Context:
        """The call as a continuation of sampled ids, if it can be one. Else as it was rendered."""
        asked = rendered.conversation
        parents = [each for each in reversed(self._turns) if _extends(asked, each.conversation)]
        if not parents:
            return rendered
        parent = max(parents, key=lambda each: (len(each.conversation.prompt), each.is_last))
        count, template = len(parent.conversation.prompt), self._template
        with suppress(BadRow):
            stop, between = between_turns(
                template.with_kwargs(asked.template_kwargs),
                *(asked.prompt[:count], asked.prompt[count:], asked.tools),
            )
            # The template may end the turn with another token than the model did, or with none.
            ids = parent.branch.prompt.ids + parent.branch.ids[: parent.end - 1]
            ids += between if stop is None else [stop, *between]
            ids += template.encode_continuation(rendered.forced) if rendered.forced else []
            if len(ids) < self._max_length:  # the template's own is shorter if it drops reasoning
                return rendered._replace(ids=ids, parent=parent)
        return rendered

    def add(self, context: Context, sample: Sample, reply: Reply) -> None:
        """Records a sample, which the agent gets as `reply`."""
        branch, asked = self._branch_for(context), context.conversation
        ended = sample.ids[-1] in self._template.stop_ids  # not at a stop string, or a limit
        branch.text = unescape(context.forced) + self._decoder.text(context.ids, sample.ids, ended)
        branch.ids += sample.ids
        branch.weights += [1.0] * len(sample.ids)
        branch.log_probs += sample.log_probs
        message = _as_message(reply)
        has_calls = message and "tool_calls" in message
        as_text = {"role": "assistant", "content": branch.text}
        branch.turns.append(message if message and has_calls else as_text)
        self._branches = [*(each for each in self._branches if each is not branch), branch]
        if ended and message:
            said = replace(asked, prompt=[*asked.prompt, message])
            self._turns.append(_Turn(said, branch, len(branch.ids)))

    def fill(self, episode: Trajectory) -> None:
        """Its own sequence, which reward functions see, is the branch that has the last reply."""
        if self._branches:
            *episode.other_branches, last = self._branches
            episode.own_prompt, episode.ids, episode.weights = last.prompt, last.ids, last.weights
            episode.log_probs, episode.turns, episode.text = last.log_probs, last.turns, last.text

    def _branch_for(self, context: Context) -> Trajectory:
        """A branch whose tokens are the context's. The first to go on from a reply keeps its."""
        asked, parent = context.conversation, context.parent
        start = parent.branch.sequence if parent and parent.is_last else None
        if not (parent and start and context.ids[: len(start)] == start):
            return Trajectory(self._row, own_prompt=Prompt(context.ids, asked.prompt, asked.tools))
        branch = parent.branch
        between = context.ids[len(start) :]
        branch.ids += between
        branch.weights += [0.0] * len(between)
        branch.turns += asked.prompt[len(parent.conversation.prompt) :]
        return branch


def _as_message(reply: Reply) -> Message | None:
    """The reply as it would be read from a request. None if no request could have it."""
    turn = {"role": "assistant", "content": reply.content, "reasoning_content": reply.reasoning}
    with suppress(BadRow):
        return TurnReader({}).read(turn | {"tool_calls": reply.calls}, "the reply", "assistant")[0]
    return None


def _extends(later: Conversation, earlier: Conversation) -> bool:
    added = later.prompt[len(earlier.prompt) :]
    return (
        bool(added)
        and "assistant" not in (added[0]["role"], added[-1]["role"])
        and (later.tools, later.template_kwargs) == (earlier.tools, earlier.template_kwargs)
        and all(map(_is_same, later.prompt, earlier.prompt))
    )


def _is_same(one: Message, other: Message) -> bool:
    """Clients drop reasoning, trim the text and renumber calls. Arguments are objects by now."""
    if not one["role"] == other["role"] == "assistant":
        return one == other
    thoughts = {each.get("reasoning_content", "").strip() for each in (one, other)} - {""}
    calls = [[call["function"] for call in each.get("tool_calls", [])] for each in (one, other)]
    is_same_text = one["content"].strip() == other["content"].strip()
    return is_same_text and len(thoughts) < 2 and calls[0] == calls[1]
