"""The Chat tab's models and conversations, apart from how they are shown.

model's sampler --pieces--> an Answer's thread --text so far--> the page, when it next redraws
"""

import gc
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from raytune_llm.chat import ChatModel
from raytune_llm.config.inputs import Keys
from raytune_llm.config.load import load_serve_config
from raytune_llm.data.groups import Message
from raytune_llm.errors import UserError, without_secrets


class Answer:
    """It is read on its own thread, so that it waits for neither the page nor another model."""

    def __init__(self, question: Message, pieces: Callable[[], Iterator[str]]) -> None:
        self.question, self.text = question, ""
        self.error: Exception | None = None
        self.ended, self._stopped = threading.Event(), threading.Event()
        threading.Thread(target=self._read, args=[pieces], daemon=True).start()

    @property
    def turns(self) -> list[Message]:
        return [self.question, {"role": "assistant", "content": self.text}]

    @property
    def is_running(self) -> bool:
        return not (self.ended.is_set() or self._stopped.is_set())

    def stop(self) -> None:
        self._stopped.set()

    def _read(self, pieces: Callable[[], Iterator[str]]) -> None:
        try:
            for piece in pieces():
                if self._stopped.is_set():
                    break
                self.text += piece
        except Exception as error:  # the page's handler reports it
            self.error = error
        finally:
            self.ended.set()


class SwappableModel(ChatModel):
    """Making one checks its config, files and template. Only `load` reads its weights."""

    def __init__(self, keys: Keys) -> None:
        config = load_serve_config(keys)
        self._find(config)
        if not self._processors:
            raise UserError("A reward model cannot write text. Give a language model.")
        names = [config.model.model_name_or_path, *config.model.adapter_name_or_path]
        self.names: list[str] = [without_secrets(name) for name in names]
        self._answers: WeakSet[Answer] = WeakSet()

    def load(self) -> None:
        self._load()

    def unload(self) -> None:
        """Ends every user's answers first, since they hold the weights."""
        for answer in list(self._answers):
            answer.stop()
            answer.ended.wait()
        self._sampler.close()
        del self._sampler
        gc.collect()

    def answer(self, messages: list[Message], system: str, fields: dict[str, Any]) -> Answer:
        def pieces() -> Iterator[str]:
            # Unlike `stream_chat`, it yields during reasoning too, so that Stop works there.
            with closing(self._replies(messages, system, None, fields)) as replies:
                yield from (each.content for each in replies)

        self._answers.add(answer := Answer(messages[-1], pieces))
        return answer


class Slot:
    """Holds one side's model, for all users."""

    def __init__(self) -> None:
        self.model: SwappableModel | None = None
        self._lock = threading.RLock()

    def load(self, keys: Keys) -> None:
        """If the new model cannot be loaded, the old one stays."""
        new = SwappableModel(keys)
        with self._lock:
            old = self.model
            self.unload()  # the two may not fit in memory together
            try:
                new.load()
                self.model = new
            except Exception as error:
                if old:
                    traceback.clear_frames(error.__traceback__)  # they hold the weights read so far
                    gc.collect()
                    old.load()
                    self.model = old
                raise

    def unload(self) -> None:
        with self._lock:
            model, self.model = self.model, None
            if model:
                model.unload()


@dataclass
class Conversation:
    """One user's conversation on one side. It starts anew when that side gets another model."""

    model: SwappableModel | None = None
    answers: list[Answer] = field(default_factory=list)

    @property
    def turns(self) -> list[Message]:
        return [turn for answer in self.answers for turn in answer.turns]

    def follow(self, model: SwappableModel | None) -> None:
        if model and model is not self.model:
            self.clear()
            self.model = model

    def ask(self, question: Message, system: str, fields: dict[str, Any]) -> Answer:
        assert self.model
        answer = self.model.answer([*self.turns, question], system, fields)
        self.answers.append(answer)
        return answer

    def take_back(self, answers: list[Answer]) -> None:
        self.answers = [each for each in self.answers if each not in answers]

    def stop(self) -> None:
        for answer in self.answers:
            answer.stop()

    def clear(self) -> None:
        self.stop()
        self.answers = []
