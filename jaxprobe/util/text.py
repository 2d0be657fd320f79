"""Text from users and models, made fit to show, and short reprs."""

import itertools
import re
import reprlib
from collections.abc import Iterable
from typing import Any

# Characters that are invisible, that reorder their neighbours, or that XML and UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MOST_RANGES = 4
_BLANK = re.compile(r"[^\S ]|[\xad\u200b-\u200f\u2060\ufeff]")


def printable(value: Any) -> str:
    return _UNPRINTABLE.sub(_escaped, str(value))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def visible(token: Any) -> str:
    """A token with its whitespace shown, since " Left" is another token than "Left"."""
    return _BLANK.sub(_escaped, printable(token)).replace(" ", "␣")


def _escaped(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def share_in_words(share: float) -> str:
    """A small share keeps a digit, so that it does not read as none."""
    size = abs(share)
    return f"{share:z.0%}" if size >= 0.095 or size < 1e-6 else f"{share:z.1%}" if size >= 0.00095 else f"{share:z.2%}"


def listed(words: list[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def ranges(numbers: Iterable[int]) -> str:
    """As in "0-3, 7, 9-12"."""
    runs = [[int(own) for _, own in run] for _, run in itertools.groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(texts if len(texts) <= _MOST_RANGES else [*texts[: _MOST_RANGES - 1], "...", texts[-1]])


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__).lstrip("_")


class _Brief(reprlib.Repr):
    def __init__(self, text_length: int) -> None:
        super().__init__()
        self.maxstring, self.maxother = text_length, 120
        self.maxlevel = 3

    def repr1(self, value: Any, level: int) -> str:
        if getattr(value, "shape", None) and hasattr(value, "dtype"):
            return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
        return f"{value:.4g}" if isinstance(value, float) else super().repr1(value, level)


brief = _Brief(70).repr  # an array as its dtype and shape, and long texts and lists cut short
briefer = _Brief(44).repr  # for a line that holds several texts


def short_repr(item: object, *parts: str, **fields: Any) -> str:
    """`Name(part, field=value)`, without the parts that are empty and the fields that are None."""
    named = [f"{name}={brief(value)}" for name, value in fields.items() if value is not None]
    return f"{type(item).__name__}({', '.join([*filter(None, parts), *named])})"
