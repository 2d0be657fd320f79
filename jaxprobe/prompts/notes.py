"""What rides along with a prompt on the host: its text, pictures and geometry."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from PIL import Image

from jaxprobe.core.errors import InputError
from jaxprobe.prompts.chat import Chat, Range
from jaxprobe.prompts.layout import ImageLayout

# Letters and digits of scripts that put spaces between words: all below the Thai block.
_WORD = r"[^\W_\u0e00-\U0010ffff]"


@dataclass(frozen=True, eq=False)
class PlacedImage:
    picture: Image.Image
    layout: ImageLayout
    digest: str  # of the picture's pixels
    positions: Int[np.ndarray, " token"]

    @property
    def key(self) -> tuple[str, bytes]:
        """Equal for one picture laid out one way, whose features can then be shared."""
        return self.digest, self.layout.geometry.rectangles.tobytes()


@dataclass(frozen=True, eq=False)
class Notes:
    chat: Chat
    text: str  # the formatted prompt, and the response if there is one
    offsets: Int[np.ndarray, "token 2"]  # into `text`
    written: tuple[Range, ...]
    images: tuple[PlacedImage, ...]
    answers: tuple[str, ...]
    labels: Mapping[str, Bool[np.ndarray, " step"]]  # over the response's tokens
    extra: Mapping[str, Any]

    def placed(self, image: int | None) -> PlacedImage:
        count = len(self.images)
        if count == 0:
            raise InputError("This prompt has no image.")
        if image is None and count > 1:
            raise InputError(f"This prompt has {count} images. Say which with image=0 to image={count - 1}.")
        if not 0 <= (image or 0) < count:
            raise InputError(f"There is no image {image}: this prompt has {count}, numbered from 0.")
        return self.images[image or 0]

    def find(self, phrase: str, occurrence: int | None) -> Bool[np.ndarray, " token"]:
        """The tokens of a phrase, as whole words: in the messages or, failing that, in the template."""
        if not phrase.strip():
            raise InputError("A span needs some text.")
        pattern = whole_words(phrase)
        found = [
            (start + match.start(), start + match.end())
            for start, end in self.written
            for match in pattern.finditer(self.text[start:end])
        ] or [match.span() for match in pattern.finditer(self.text)]
        if not found:
            raise InputError(f"The prompt does not contain {phrase!r}. Spans match whole words, in the same case.")
        if occurrence is None and len(found) > 1:
            raise InputError(f"{phrase!r} occurs {len(found)} times. Choose an occurrence, 0 to {len(found) - 1}.")
        if not -len(found) <= (occurrence or 0) < len(found):
            raise InputError(f"There is no occurrence {occurrence} of {phrase!r}: it occurs {len(found)} times.")
        return overlapping(self.offsets, found[occurrence or 0])


def whole_words(phrase: str) -> re.Pattern[str]:
    before = f"(?<!{_WORD})" if re.match(_WORD, phrase[:1]) else ""
    after = f"(?!{_WORD})" if re.match(_WORD, phrase[-1:]) else ""
    return re.compile(before + re.escape(phrase) + after)


def overlapping(offsets: Int[np.ndarray, "token 2"], characters: Range) -> Bool[np.ndarray, " token"]:
    return (offsets[:, 0] < characters[1]) & (offsets[:, 1] > characters[0])
