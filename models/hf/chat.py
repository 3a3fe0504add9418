"""A dialogue as token ids, by the checkpoint's own tokenizer and chat template.

The dialogue only grows: sampled ids are never decoded and encoded again. Control tokens come only from the
template. If a message spells one out, it is encoded as ordinary text.
"""

import contextlib
import copy
import functools
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from absl import logging

from esopt.core.errors import UserError
from esopt.models.architecture import text_config
from esopt.models.hf import hub, messages
from esopt.models.hf.chat_template import ChatTemplate
from esopt.models.hf.messages import Message, Observation, Tools
from esopt.models.sampler import stopping

# Unicode noncharacters. They break up control tokens in a message and tags in a tool's, and stand in for a reply.
_ESCAPE, _BREAK, _REPLY = "\ufdd0", "\ufdd2", "\ufdd1"
_UNENCODABLE = re.compile(f"[{_ESCAPE}{_BREAK}{_REPLY}\ud800-\udfff]")
_LAST_THOUGHT = re.compile(r"<think>\s*(</think>\s*)?\Z")  # A block that the template opened, perhaps empty.
_QUESTION: Message = {"role": "user", "content": "?"}
_EXCHANGE: list[Message] = [_QUESTION, {"role": "assistant", "content": _REPLY}]
_UNNAMED_CALL = {"tool_call_id": "000000000"}  # Mistral's template needs an id of this length.
_TOOL_TAG = re.compile(r"<(?=/?tool_(?:call|response)>)")
_CALL_MARKS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
END_OF_THOUGHT = "\n</think>\n\n"


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and the like, which older files store as objects."""
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}


def read_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    content = hub.read_bytes(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(content.decode(json.detect_encoding(content)))
    except Exception as error:  # tokenizers raises nothing more specific.
        raise UserError(f"{path} is damaged ({error}). Download or copy it again.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Chat:
    def __init__(
        self, folder: Path, chat_args: Mapping[str, Any], tokenizer: tokenizers.Tokenizer | None = None
    ) -> None:
        self.arguments = chat_args
        self._tokenizer = tokenizer or read_tokenizer(folder)
        config = hub.read_json(folder / "tokenizer_config.json", required=False)
        named = _named_tokens(hub.read_json(folder / "special_tokens_map.json", required=False)) | _named_tokens(config)
        self._template = ChatTemplate(folder, config, named)

        added = self._tokenizer.get_added_tokens_decoder()
        self._control_ids = {token.content: index for index, token in added.items() if token.special}
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # Such as Qwen's <tool_call>, which is one token but not a control token.
        tags = [token.content for token in added.values() if not token.special and token.content[:1] in "<["]
        self._tags = re.compile("|".join(map(re.escape, tags)) or "(?!)")
        self._known_roles = {"user": True, "assistant": True}

        end_ids = [self._end_of_turn(), self._tokenizer.token_to_id(named.get("eos_token", ""))]
        # What `decode` drops. Other stop tokens may be part of the text, and a call cannot be read without its marks.
        self._hidden_ids = {*end_ids, *(index for text, index in self._control_ids.items() if text not in _CALL_MARKS)}
        for file in ("config.json", "generation_config.json"):
            listed = text_config(hub.read_json(folder / file, required=False)).get("eos_token_id")
            end_ids += listed if isinstance(listed, list) else [listed]
        self._end_ids = list(dict.fromkeys(token for token in end_ids if token is not None))

    def _end_of_turn(self) -> int | None:
        """The control token with which the template ends a reply. A base model's config does not name it."""
        with contextlib.suppress(UserError):  # A failing template is reported when a real dialogue uses it.
            after = self._render([*_EXCHANGE, _QUESTION]).partition(_REPLY)[2]
            if control := self._control.match(after.lstrip()):
                return self._control_ids[control[0]]
        return None

    def without_thinking(self) -> "Chat":
        chat = copy.copy(self)
        chat.arguments = {**self.arguments, "enable_thinking": False}
        return chat

    @property
    def thought_opening(self) -> str:
        """The tag with which the template opens a thought for the model to continue; empty if it opens none."""
        thought = _LAST_THOUGHT.search(self._render([_QUESTION]))
        return thought[0] if thought and not thought[1] else ""

    @functools.cached_property
    def _text_tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.encode_special_tokens = True  # That is, as ordinary text.
        return tokenizer

    @property
    def vocab_size(self) -> int:
        return self._tokenizer.get_vocab_size()

    def opening(
        self, observation: Observation, system_prompt: str | None = None, reply_prefix: str = "", tools: Tools = ()
    ) -> list[int]:
        """The ids up to where the model writes its first reply."""
        dialogue = messages.with_system(messages.as_messages(observation), system_prompt)
        if tools and not self._shows_tools:
            dialogue, tools = messages.with_system(dialogue, messages.tools_prompt(tools)), ()
        first = int(dialogue[0]["role"] == "system" and self._takes_system_prompt)
        turns = [*self._escaped(dialogue[:first]), *self._later_turns(dialogue[first:])]
        text = self._template.render(turns, self.arguments, self._escaped(tools))
        return self._encode(_with_prefix(text, reply_prefix))

    @functools.cached_property
    def _takes_system_prompt(self) -> bool:
        with contextlib.suppress(UserError):
            return _BREAK in self._render(messages.with_system([_QUESTION], _BREAK))
        return False

    @functools.cached_property
    def takes_two_user_turns(self) -> bool:
        """Some templates need the roles to alternate."""
        with contextlib.suppress(UserError):
            return _BREAK in self._render([_QUESTION, {"role": "user", "content": _BREAK}])
        return False

    @functools.cached_property
    def _shows_tools(self) -> bool:
        schema = {"name": "a_trial_tool", "description": "?", "parameters": {"type": "object", "properties": {}}}
        text = self._template.render([_QUESTION], self.arguments, [{"type": "function", "function": schema}])
        if "a_trial_tool" in text:
            return True
        logging.log_first_n(logging.WARNING, "The chat template shows no tools, so the system prompt lists them.", 1)
        return False

    def prompt(self, dialogue: Sequence[Message], reply_prefix: str = "") -> list[int]:
        """Like `opening`, for messages that are not yet checked."""
        try:
            return self.opening(messages.checked(dialogue or [None]), None, reply_prefix)
        except messages.MessageError as error:
            raise UserError(f"The dialogue has {error}. Correct that.") from error

    def continuation(
        self, last_token: int, observation: Observation, system_prompt: str | None = None, reply_prefix: str = ""
    ) -> list[int]:
        """The ids between a reply that ended in `last_token` and where the model writes the next one."""
        earlier = _EXCHANGE
        if system_prompt is not None and self._takes_system_prompt:
            earlier = messages.with_system(_EXCHANGE, self._escape(system_prompt))
        turns = self._later_turns(messages.as_messages(observation))
        _, marker, text = self._render([*earlier, *turns]).partition(_REPLY)
        if not marker:
            raise UserError("The model's chat template drops earlier replies. Use an environment with context='fresh'.")
        ids = self._encode(_with_prefix(text, reply_prefix))
        closed_by_model = last_token in self._end_ids or last_token in self._control_ids.values()
        if closed_by_model and last_token in ids:
            closing = ids.index(last_token) + 1
            if not self.decode(ids[: closing - 1], keep_control=True).strip():
                return ids[closing:]
        return ids

    def whole_reply(self, text: str) -> list[int]:
        """The ids of a given reply, with its end token."""
        text = self._escape(text)
        for mark in _CALL_MARKS:
            text = text.replace(_ESCAPE.join(mark), mark)
        return self._encode(text) + self._end_ids[:1]

    def as_written(self, reply: Message) -> str:
        """The text that the model would write for an assistant's message, with any `tool_calls` in its own format."""
        thought = reply.get("reasoning_content")
        text = reply["content"]
        if reply.get("tool_calls") and self._shows_tools:
            calls = [{"id": _UNNAMED_CALL["tool_call_id"], **call} for call in reply["tool_calls"]]
            message = {"role": "assistant", "content": text, "tool_calls": calls}
            result = _UNNAMED_CALL | {"role": "tool", "content": "?"}
            later = [_EXCHANGE[1], _QUESTION]  # Before another question, templates add no empty thought.
            plain, called = (
                self._render([_QUESTION, *turns, *later]) for turns in ([], [self._escaped(message), result])
            )
            start = len(os.path.commonprefix([plain.partition(_REPLY)[0], called]))  # noqa: RUF071 (no paths)
            ids = self._encode(called[start:])
            text = self.decode(list(itertools.takewhile(lambda token: token not in self._end_ids, ids)))
        elif reply.get("tool_calls"):
            text += messages.calls_as_prompted(reply["tool_calls"])
        return f"<think>\n{thought}{END_OF_THOUGHT}{text}" if thought else text

    def decode(self, ids: Sequence[int], keep_control: bool = False) -> str:
        if not keep_control:
            ids = [token for token in ids if token not in self._hidden_ids]
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def reply_text(self, context: Sequence[int], reply: Sequence[int]) -> str:
        """What `reply` adds to the text. Decoded by itself, it would lose its leading space in some tokenizers."""
        before, whole = self.decode(context[-4:]), self.decode([*context[-4:], *reply])
        return whole[len(before) :] if whole.startswith(before) else self.decode(reply)

    def stop_table(self, vocab_size: int, stop_tokens: Sequence[str], stop_strings: Sequence[str]) -> np.ndarray:
        """[states, V]; see `stopping.stop_table`."""
        ids = self.stop_ids(stop_tokens)
        return stopping.stop_table(vocab_size, ids, stop_strings, self._pieces if stop_strings else ())

    def stop_ids(self, stop_tokens: Sequence[str]) -> list[int]:
        """The ids of the model's end tokens and of `stop_tokens`."""
        ids = list(self._end_ids)
        for token in stop_tokens:
            encoded = self._encode(token)
            if len(encoded) != 1:
                raise UserError(
                    f"stop_tokens: {token!r} is not one token of this model. "
                    "Put longer text in the environment's stop_strings."
                )
            ids += encoded
        return list(dict.fromkeys(ids))

    @functools.cached_property
    def _pieces(self) -> list[bytes]:
        """Each token's bytes, by id. Decoding would not do: a token may hold part of a character."""
        tokenizer, added = self._tokenizer, self._tokenizer.get_added_tokens_decoder()
        to_bytes = _byte_level_piece if "ByteLevel" in repr(tokenizer.decoder) else _sentence_piece
        return [
            added[index].content.encode() if index in added else to_bytes(tokenizer.id_to_token(index) or "")
            for index in range(self.vocab_size)
        ]

    def _render(self, dialogue: Sequence[Message]) -> str:
        return self._template.render(dialogue, self.arguments)

    def _later_turns(self, dialogue: Sequence[Message]) -> list[Message]:
        """The user sends what the template has no role for, in one turn, since roles may have to alternate."""
        turns: list[Message] = []
        last_was_converted = False
        for message in map(self._escaped, dialogue):
            if is_converted := not self._has_role(message["role"]):
                message = {"role": "user", "content": message["content"]}
            if (is_converted or last_was_converted) and turns and turns[-1]["role"] == message["role"] == "user":
                turns[-1] = {**turns[-1], "content": f"{turns[-1]['content']}\n\n{message['content']}"}
            else:
                turns.append(_UNNAMED_CALL | message if message["role"] == "tool" else message)
            last_was_converted = is_converted
        return turns

    def _has_role(self, role: str) -> bool:
        """Some templates drop or refuse a tool's message, or a system message after the first turn."""
        if role not in self._known_roles:
            self._known_roles[role] = False
            with contextlib.suppress(UserError):
                text = self._render([*_EXCHANGE, _UNNAMED_CALL | {"role": role, "content": _BREAK}])
                self._known_roles[role] = _BREAK in text.partition(_REPLY)[2]
            if not self._known_roles[role]:
                logging.warning("The chat template has no place for a %s message there, so the user sends it.", role)
        return self._known_roles[role]

    def _escaped(self, value: Any) -> Any:
        """Escapes every text in a message. A tool's output cannot spell a tag either, and so cannot forge a call."""
        if isinstance(value, list | tuple):
            return list(map(self._escaped, value))
        if not isinstance(value, Mapping):
            return self._escape(value) if isinstance(value, str) else value
        escaped = {self._escaped(key): self._escaped(inner) for key, inner in value.items()}
        if value.get("role") == "tool" and isinstance(value.get("content"), str):
            content = _TOOL_TAG.sub("&lt;", escaped["content"])  # In some vocabularies these are ordinary text.
            escaped["content"] = self._tags.sub(lambda tag: tag[0][0] + _BREAK + tag[0][1:], content)
        return escaped

    def _escape(self, text: str) -> str:
        text = _UNENCODABLE.sub("\ufffd", text)
        return self._control.sub(lambda match: _ESCAPE.join(match[0]), text)

    def _encode(self, text: str) -> list[int]:
        return [token for part in text.split(_BREAK) for token in self._encode_part(part)]

    def _encode_part(self, text: str) -> list[int]:
        if _ESCAPE not in text:
            return self._tokenizer.encode(text, add_special_tokens=False).ids
        ids = []
        for part in self._control.split(text):
            if part in self._control_ids:
                ids.append(self._control_ids[part])
            else:
                ids += self._text_tokenizer.encode(part.replace(_ESCAPE, ""), add_special_tokens=False).ids
        return ids


def _with_prefix(prompt: str, reply_prefix: str) -> str:
    """Whatever the template does, the prompt ends inside a <think> block only if `reply_prefix` opens one."""
    if not (thought := _LAST_THOUGHT.search(prompt, max(len(prompt) - 40, 0))):
        return prompt + reply_prefix
    if reply_prefix.lstrip().startswith("<think>"):
        return prompt[: thought.start()] + reply_prefix
    return prompt + END_OF_THOUGHT * (not thought[1]) + reply_prefix


# Byte-level BPE spells a printable Latin-1 byte as itself, and the others as U+0100 onwards.
_UNPRINTABLE = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
_BYTE_OF_LETTER = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


def _byte_level_piece(token: str) -> bytes:
    return token.translate(_BYTE_OF_LETTER).encode("latin-1", errors="ignore")


def _sentence_piece(token: str) -> bytes:
    single_byte = re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token)
    return bytes.fromhex(single_byte[1]) if single_byte else token.replace("\u2581", " ").encode()
