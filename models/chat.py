"""A dialogue as token ids, by the checkpoint's own tokenizer and chat template.

The dialogue only grows: sampled ids are never decoded and encoded again. Control tokens come from the
template alone; one that is spelt out in a message is encoded as ordinary text.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from esopt.models import hub, stopping
from esopt.models.architecture import text_config
from esopt.models.errors import UserError, check_for_outage
from esopt.models.template import ChatTemplate

# Noncharacters, which Unicode reserves for internal use.
_ESCAPE, _REPLY = "\ufdd0", "\ufdd1"
_UNENCODABLE = re.compile(f"[{_ESCAPE}{_REPLY}\ud800-\udfff]")


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and the like, which older files store as objects."""
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}


class Chat:
    def __init__(self, folder: Path, chat_args: Mapping[str, Any]) -> None:
        self._definition = json.dumps(hub.read_json(folder / "tokenizer.json"))
        try:
            self._tokenizer = self._new_tokenizer()
        except Exception as error:  # tokenizers raises nothing more specific.
            check_for_outage(error, folder)
            raise UserError(f"{folder / 'tokenizer.json'} is damaged ({error}). Download or copy it again.") from error
        config = hub.read_json(folder / "tokenizer_config.json", required=False)
        named = _named_tokens(hub.read_json(folder / "special_tokens_map.json", required=False)) | _named_tokens(config)
        self._template = ChatTemplate(folder, config, {**named, **chat_args})

        added = self._tokenizer.get_added_tokens_decoder()
        self._control_ids = {token.content: index for index, token in added.items() if token.special}
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        end_ids = [self._tokenizer.token_to_id(named.get("eos_token", ""))]
        model, generation = (
            hub.read_json(folder / f"{name}config.json", required=False) for name in ("", "generation_")
        )
        for listed in (each.get("eos_token_id") for each in (text_config(model), generation)):
            end_ids += listed if isinstance(listed, list) else [listed]
        self._end_ids = list(dict.fromkeys(token for token in end_ids if token is not None))

    def _new_tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self._definition)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def _text_tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = self._new_tokenizer()
        tokenizer.encode_special_tokens = True  # That is, as ordinary text.
        return tokenizer

    @property
    def vocab_size(self) -> int:
        return self._tokenizer.get_vocab_size()

    def opening(self, observation: str, system_prompt: str | None = None, reply_prefix: str = "") -> list[int]:
        """The ids up to where the model writes its first reply."""
        text = self._template.render([*self._system(system_prompt), ("user", self._escape(observation))])
        return self._encode(text + reply_prefix)

    def continuation(
        self, last_token: int, observation: str, system_prompt: str | None = None, reply_prefix: str = ""
    ) -> list[int]:
        """The ids between a reply that ended in `last_token` and where the model writes the next one."""
        turns = [("user", "?"), ("assistant", _REPLY), ("user", self._escape(observation))]
        _, found, text = self._template.render([*self._system(system_prompt), *turns]).partition(_REPLY)
        if not found:
            raise UserError("The model's chat template drops earlier replies. Use an environment with context='fresh'.")
        ids = self._encode(text + reply_prefix)
        closed_by_model = last_token in self._end_ids or last_token in self._control_ids.values()
        if closed_by_model and last_token in ids:
            closing = ids.index(last_token) + 1
            if not self.decode(ids[: closing - 1], keep_control=True).strip():
                return ids[closing:]
        return ids

    def whole_reply(self, text: str) -> list[int]:
        """The ids of a reply that nobody sampled, with its end token."""
        return self._encode(self._escape(text)) + self._end_ids[:1]

    def decode(self, ids: Sequence[int], keep_control: bool = False) -> str:
        if not keep_control:
            ids = [token for token in ids if token not in self._end_ids]
        return self._tokenizer.decode(list(ids), skip_special_tokens=not keep_control)

    def reply_text(self, context: Sequence[int], reply: Sequence[int]) -> str:
        """What `reply` adds to the text. Decoded by itself, it would lose its leading space in some tokenizers."""
        before, whole = self.decode(context[-4:]), self.decode([*context[-4:], *reply])
        return whole[len(before) :] if whole.startswith(before) else self.decode(reply)

    def stop_table(self, vocab_size: int, stop_tokens: Sequence[str], stop_strings: Sequence[str]) -> np.ndarray:
        """[states, V]; see `stopping.stop_table`."""
        ids = set(self._end_ids)
        for token in stop_tokens:
            encoded = self._encode(token)
            if len(encoded) != 1:
                raise UserError(
                    f"stop_tokens: {token!r} is not one token of this model. "
                    "Put longer text in the environment's stop_strings."
                )
            ids.update(encoded)
        return stopping.stop_table(vocab_size, ids, stop_strings, self._pieces if stop_strings else ())

    @functools.cached_property
    def _pieces(self) -> list[bytes]:
        """Each token's bytes, by id. Decoding would not do: a token may hold part of a character."""
        tokenizer, added = self._tokenizer, self._tokenizer.get_added_tokens_decoder()
        byte_level = "ByteLevel" in json.dumps(json.loads(self._definition).get("decoder"))
        to_bytes = _byte_level_piece if byte_level else _sentence_piece
        return [
            added[index].content.encode() if index in added else to_bytes(tokenizer.id_to_token(index) or "")
            for index in range(self.vocab_size)
        ]

    def _system(self, prompt: str | None) -> list[tuple[str, str]]:
        return [] if prompt is None else [("system", self._escape(prompt))]

    def _escape(self, text: str) -> str:
        text = _UNENCODABLE.sub("\ufffd", text)
        return self._control.sub(lambda match: _ESCAPE.join(match[0]), text)

    def _encode(self, text: str) -> list[int]:
        if _ESCAPE not in text:
            return self._tokenizer.encode(text, add_special_tokens=False).ids
        ids = []
        for part in self._control.split(text):
            if part in self._control_ids:
                ids.append(self._control_ids[part])
            else:
                ids += self._text_tokenizer.encode(part.replace(_ESCAPE, ""), add_special_tokens=False).ids
        return ids


# Byte-level BPE spells a printable Latin-1 byte as itself, and the others as U+0100 onwards.
_UNPRINTABLE = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
_BYTE_OF_LETTER = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


def _byte_level_piece(token: str) -> bytes:
    return token.translate(_BYTE_OF_LETTER).encode("latin-1", errors="ignore")


def _sentence_piece(token: str) -> bytes:
    single_byte = re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token)
    return bytes.fromhex(single_byte[1]) if single_byte else token.replace("\u2581", " ").encode()
