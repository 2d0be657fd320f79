"""Tokenizing so that a special token typed by a user stays text."""

import itertools
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from jaxprobe.core.errors import InputError
from jaxprobe.prompts.chat import Range

_BOUNDARY = "\ue000boundary\ue001"


class Token(NamedTuple):
    id: int
    start: int  # characters of the text
    end: int


class TextEncoder:
    def __init__(self, tokenizer: Any, adds_start: bool) -> None:
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self._control = {
            index for index, token in added.items() if token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)
        }
        bare, dressed = (tokenizer.encode("a", add_special_tokens=flag) for flag in (False, True))
        self._start = dressed[: dressed.index(bare[0])] if adds_start else []

    def encode(self, text: str, written: Sequence[Range]) -> list[Token]:
        """What the tokenizer gives, except that no control token is read out of the `written` ranges."""

        def is_typed(token: Token) -> bool:
            return token.id in self._control and any(start < token.end and token.start < end for start, end in written)

        def is_markup(token: Token) -> bool:
            return token.id in self._control and not is_typed(token)

        tokens: list[Token] = []
        runs = [list(run) for _, run in itertools.groupby(_encode(self._backend, text), is_markup)]
        for index, run in enumerate(runs):
            if any(map(is_typed, run)):
                start = tokens[-1].end if tokens else 0
                end = runs[index + 1][0].start if index + 1 < len(runs) else len(text)
                run = self._encode_literally(text, start, end)
            tokens += run
        has_start = [token.id for token in tokens[: len(self._start)]] == self._start
        return tokens if has_start else [*(Token(index, 0, 0) for index in self._start), *tokens]

    def _encode_literally(self, text: str, start: int, end: int) -> list[Token]:
        # SentencePiece treats the start of a text differently from what follows a control token.
        lead = _BOUNDARY if start else ""
        tokens = _encode(self._literal, lead + text[start:end], start - len(lead))[bool(lead) :]
        for token in tokens:
            if token.id in self._control and token.id != self._tokenizer.unk_token_id:
                raise InputError(f"This tokenizer cannot write {text[token.start : token.end]!r} as text. Reword it.")
        return tokens

    @cached_property
    def _literal(self) -> Tokenizer:
        literal = Tokenizer.from_str(json.dumps({**json.loads(self._backend.to_str()), "added_tokens": []}))
        literal.add_special_tokens([AddedToken(_BOUNDARY, normalized=False)])
        return literal


def _encode(tokenizer: Tokenizer, text: str, shift: int = 0) -> list[Token]:
    encoding = tokenizer.encode(text, add_special_tokens=False)
    pairs = zip(encoding.ids, encoding.offsets, strict=True)
    return [Token(index, start + shift, end + shift) for index, (start, end) in pairs]
