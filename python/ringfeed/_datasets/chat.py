"""Tokenises conversations through a chat template, and finds the tokens that the assistant wrote."""

import json
import os
import re
from functools import cached_property
from typing import Any

import numpy as np

from .tokenizer import Answer, Engines, Transformers, digest_of

# The bit of a stored id which says that the token is left out of the loss.
_NO_LOSS = 1 << 31
_MARKED = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_ANSWER = "RingfeedAnswer"
_UNCLEAR = (
    "the chat template changes earlier turns as a conversation grows, so the assistant's tokens cannot be "
    "found; put {% generation %} and {% endgeneration %} around them in the template"
)

Messages = list[dict[str, Any]]


class _BadConversation(Exception):
    pass


class Chat(Transformers):
    """A transformers tokenizer whose texts are JSON objects, with a list of messages and perhaps `tools`."""

    def __init__(self, tokenizer: Any, column: str) -> None:
        super().__init__(tokenizer)
        self._column = column
        if self.backend is None:
            raise ValueError("conversations need a tokenizer that is backed by the tokenizers library")
        if not tokenizer.chat_template:
            raise ValueError("the tokenizer has no chat template; set its chat_template")

    def key(self) -> bytes:
        templates = self.tokenizer.chat_template, self.tokenizer.special_tokens_map
        return digest_of(Transformers(self.tokenizer).key(), *templates, self._sanitises())

    def end_token(self) -> None:
        """The template ends each turn itself."""

    def engines(self) -> Engines:
        return Engines(None, False, self.encode, [])

    def encode(self, texts: list[str]) -> list[Answer]:
        return [self._answer(record[self._column], record.get("tools")) for record in map(json.loads, texts)]

    def _sanitises(self) -> bool:
        """Whether a special token's spelling within a message is tokenised as ordinary text."""
        return bool(getattr(self.tokenizer, "sanitize_control_tokens", False))

    def _answer(self, messages: Messages, tools: Any) -> Answer:
        if not all(isinstance(message, dict) and "role" in message for message in messages):
            return 'each of its messages must be an object with a "role" and a "content"'
        if not any(message["role"] == "assistant" for message in messages):
            return 'none of its messages has the role "assistant", so there is nothing to learn from it'
        try:
            tools = (json.loads(tools) if tools and isinstance(tools, str) else tools) or None
            ids, is_learnt = self._tokens(messages, tools)
        except (MemoryError, OSError, ImportError):
            raise
        except _BadConversation as error:
            return str(error)
        except Exception as error:
            return f"the chat template refuses it ({type(error).__name__}: {error})"
        if not np.any(is_learnt):
            return "the chat template gives the assistant no tokens"
        return list(np.where(is_learnt, ids, np.add(ids, _NO_LOSS)).tolist())

    def _tokens(self, messages: Messages, tools: Any) -> tuple[list[int], Any]:
        """The ids, and for each whether it is the assistant's."""
        apply, quiet = self.tokenizer.apply_chat_template, {"verbose": False}
        if _MARKED.search(self.tokenizer.get_chat_template(None, tools)):
            marked = apply(
                messages, tools, return_dict=True, return_assistant_tokens_mask=True, tokenizer_kwargs=quiet
            )
            ids, is_learnt = marked["input_ids"], marked["assistant_masks"]
        else:
            whole = self._render(messages, tools)
            encoded = self.tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, **quiet)
            ids, (starts, ends) = encoded["input_ids"], np.reshape(encoded["offset_mapping"], (-1, 2)).T
            is_learnt = np.zeros(len(ids), bool)
            for turn, message in enumerate(messages):
                if message["role"] == "assistant":
                    start, end = self._span(messages[: turn + 1], tools, whole)
                    is_learnt |= (ends > start) & (starts < end)
        if self._sanitises() and ids != apply(messages, tools, return_dict=False, tokenizer_kwargs=quiet):
            raise _BadConversation("one of its messages spells a special token")
        return ids, is_learnt

    def _render(self, messages: Messages, tools: Any = None, *, prompts: bool = False) -> str:
        if not messages:
            return ""
        return str(
            self.tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=prompts)
        )

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """What opens the assistant's turn if the template has no prompt, and the token that closes it."""
        question = [{"role": "user", "content": "Question"}]
        before, _, after = self._render([*question, {"role": "assistant", "content": _ANSWER}]).partition(
            _ANSWER
        )
        prompt = self._render(question, prompts=True)
        has_no_prompt = prompt == self._render(question) and before.startswith(prompt)
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        closing = [token for token in added if token.strip() and token in after]
        first = min(closing, key=lambda token: (after.index(token), -len(token)), default="")
        return before[len(prompt) :].rstrip(" ") if has_no_prompt else "", first

    def _span(self, messages: Messages, tools: Any, whole: str) -> tuple[int, int]:
        """The characters of `whole` that a model would generate as the last of `messages`, which start it."""
        opening, closing = self._frame
        prompt, so_far = self._render(messages[:-1], tools, prompts=True), self._render(messages, tools)
        if len(messages) == 1:
            start = so_far.rindex(messages[0]["content"].strip())
        elif whole.startswith(prompt):
            start = len(prompt) + len(opening) * whole.startswith(opening, len(prompt))
        elif whole.startswith(self._render(messages[:-1], tools)):
            # The prompt ends with something that a finished turn lacks, such as the start of a thought.
            start = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        else:
            raise _BadConversation(_UNCLEAR)
        last = so_far.rfind(closing, start) if closing else -1
        end = len(so_far) if last < 0 else last + len(closing)
        if whole.startswith(so_far[:end]):
            return start, end
        # Only the last turn keeps some part, such as its thoughts.
        if last < 0 or closing not in whole[start:]:
            raise _BadConversation(_UNCLEAR)
        return start, whole.index(closing, start) + len(closing)
