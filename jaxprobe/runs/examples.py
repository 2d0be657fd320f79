"""One row of a dataset."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from jaxprobe.errors import InputError
from jaxprobe.runs.spans import Span, read_spans
from jaxprobe.util.text import short_repr


@dataclass(frozen=True)
class Drawn:
    """Stands where an example takes an image's path. Equal keys must mean equal pixels: a run's identity holds it."""

    key: str
    draw: Callable[[], Image.Image] = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.key


Pictured = Path | Drawn | tuple[Path, ...] | None


def picture_of(image: Pictured) -> Any:
    """What a processor takes as its `image`."""
    return image.draw() if isinstance(image, Drawn) else image


@dataclass(frozen=True)
class Example:
    """One row of a dataset: a prompt, and what is scored on it.

    A `Study` reads these from a data file, or takes a list of them.

    Attributes:
        id: A name that no other example of the study has. It labels the `example` dimension of results.
        prompt: The question.
        image: The path of the picture that the question is about, or several paths.
        answer: The reply to score.
        versus: The reply to compare `answer` with.
        response: A whole response to score, in place of an answer.
        spans: The start character, end character and label of stretches of `response`.
        group: Examples of one group are not independent, so intervals and splits keep them together. The default is the
            image or, without one, the id.
        corrupt_image: The picture of the corrupt prompt, for activation patching and resample ablation.
        corrupt_prompt: The question of the corrupt prompt.
        extra: The row's other columns. A metric finds them in `prompt.extra`.
        line: Where the row starts in its file, or 0 if it is from no file of lines.
        choices: All the replies among which the model chooses. Those other than `answer` are its rivals.
        references: The written replies that earn credit in an evaluation, if there are more than `answer`.
        end_turn: Whether the end of the turn is scored with each answer.
        special_tokens: Whether special tokens in the texts are read as tokens.

    Example:
        ```python
        examples = [
            jp.Example("plain", "Is the circle on the left or the right?", "photo.jpg", "Left", "Right"),
            jp.Example("mirrored", "Is the circle on the left or the right?", "mirrored.jpg", "Right", "Left"),
        ]
        study = jp.Study(model, params, processor, examples)
        ```
    """

    id: str
    prompt: str
    image: Pictured = None
    answer: str | None = None
    versus: str | None = None
    response: str | None = None
    spans: tuple[Span, ...] = ()
    group: str = ""
    corrupt_image: Pictured = None
    corrupt_prompt: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    line: int = field(default=0, compare=False)
    choices: tuple[str, ...] = ()
    end_turn: bool = False
    special_tokens: bool = False
    references: tuple[str, ...] = ()

    @property
    def candidates(self) -> list[str]:
        # The answer, and then its rivals.
        return list(dict.fromkeys(own for own in (self.answer, self.versus, *self.choices) if own is not None))

    def __post_init__(self) -> None:
        for name in ("image", "corrupt_image"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, Path(getattr(self, name)))
            elif isinstance(getattr(self, name), list | tuple):
                object.__setattr__(self, name, tuple(map(Path, getattr(self, name))))
        if self.choices and self.answer not in self.choices:
            raise InputError(f"The answer {self.answer!r} is not among the choices {', '.join(self.choices)}.")
        if any(isinstance(span, dict) for span in self.spans):  # as a file gives them
            object.__setattr__(self, "spans", read_spans(list(self.spans), self.response))
        object.__setattr__(self, "group", str((self.image or self.id) if self.group in ("", None) else self.group))

    def __repr__(self) -> str:
        image = tuple(map(str, self.image)) if isinstance(self.image, tuple) else self.image and str(self.image)
        scored = {"answer": self.answer, "versus": self.versus, "response": self.response}
        return short_repr(self, id=self.id, prompt=self.prompt, image=image, **scored)
