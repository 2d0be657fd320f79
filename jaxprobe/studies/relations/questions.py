"""Scenes of objects in a line, and the questions and descriptions that are written about them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from string import Formatter
from typing import Literal, NamedTuple

from jaxprobe.errors import InputError, unknown
from jaxprobe.runs.examples import Drawn
from jaxprobe.util.text import short_repr

AxisName = Literal["horizontal", "vertical", "depth"]
Template = Literal["target-first", "reference-first"]
Listing = Literal["forward", "backward"]
Box = tuple[int, int, int, int]
Characters = dict[str, list[tuple[int, int]]]  # the stretches of a text, by what they say


class Axis(NamedTuple):
    answers: tuple[str, str]  # for an object that comes earlier, and later, along the axis
    middle: str
    ends: tuple[str, str]  # as a description names them
    line: str
    choice: str  # the answers, as they stand between two names


AXES: dict[AxisName, Axis] = {
    "horizontal": Axis(("left", "right"), "middle", ("left", "right"), "row", "{option} or {other} of"),
    "vertical": Axis(("above", "below"), "center", ("top", "bottom"), "column", "{option} or {other}"),
    "depth": Axis(("front", "behind"), "between", ("front", "back"), "line", "in {option} of or {other}"),
}
TEMPLATES: dict[Template, str] = {
    "target-first": "Is the {target} {choice} the {reference}? Answer with one word.",
    "reference-first": "Relative to the {reference}, is the {target} {option} or {other}? Answer with one word.",
}
LISTINGS: tuple[Listing, ...] = ("forward", "backward")
_DESCRIPTION = "{count} objects form a {line}, {direction}: "


@dataclass(frozen=True)
class Scene:
    """Two or three objects along an axis, of which two are asked about.

    Attributes:
        id: A name that no other scene of the run has.
        objects: Their names, from left to right, top to bottom or front to back.
        axis: The axis along which they lie: `horizontal`, `vertical` or `depth`.
        pair: The places in `objects` of the target and the reference.
        image: The picture's path. A synthetic scene has a recipe here, and `scene.image.draw()` gives its picture.
        family: Scenes of one family are not independent, so the bootstrap resamples them together.
        subset: The dataset that the scene belongs to. Scores are also given for each subset.
        boxes: Each object's (left, top, right, bottom) in pixels. With images, `patch` and `locate` need them.
        swap: The scene in which the target and the reference have traded places. `patch` needs it.
        reciprocal: Whether the reversed question counts towards accuracy too, or only tests consistency.

    Example:
        ```python
        scene = jp.relations.Scene("room", ("cat", "sofa"), "horizontal", (0, 1), "photo.jpg", family="room")
        print(scene.question().text, scene.question().answer)
        ```
    """

    id: str
    objects: tuple[str, ...]
    axis: AxisName
    pair: tuple[int, int]
    image: str | Path | Drawn
    family: str
    subset: str = "own"
    boxes: tuple[Box, ...] | None = None
    swap: Scene | None = None
    reciprocal: bool = False

    def __post_init__(self) -> None:
        if self.axis not in AXES:
            raise unknown("axis", self.axis, AXES)
        if len(self.objects) not in (2, 3) or len(set(self.pair) & set(range(len(self.objects)))) != 2:
            raise InputError(f"Scene {self.id} needs two or three objects, and the places of two of them as its pair.")
        if isinstance(self.image, str):
            object.__setattr__(self, "image", Path(self.image))

    def location(self, place: int) -> str:
        axis = AXES[self.axis]
        return {0: axis.answers[0], len(self.objects) - 1: axis.answers[1]}.get(place, axis.middle)

    def question(self, template: Template = "target-first", listing: Listing | None = None) -> Question:
        """Writes the question of where the target is, relative to the reference.

        Args:
            template: Which of the two objects the question names first.
            listing: If given, a description comes first, which lists the objects `forward` or `backward`.

        Returns:
            The question, with its `text`, its `answer`, and `reversed()`, which exchanges the two roles.

        Example:
            ```python
            question = jp.relations.scenes(limit=1)[0].question("reference-first", listing="forward")
            print(question.text, question.answer, question.reversed().answer)
            ```
        """
        return Question(self, *self.pair, template, listing)

    def __repr__(self) -> str:
        return short_repr(self, id=self.id, objects=self.objects, axis=self.axis, pair=self.pair)


@dataclass(frozen=True)
class Question:
    """A question about where one object of a scene is, relative to another. `Scene.question` makes one.

    Attributes:
        scene: The scene that it is about.
        target: The place in `scene.objects` of the object that is asked about.
        reference: The place of the object that the target is compared with.
        template: Which of the two is named first.
        listing: The order in which a description lists the objects before the question, or None for no description.
    """

    scene: Scene
    target: int
    reference: int
    template: Template = "target-first"
    listing: Listing | None = None

    def __post_init__(self) -> None:
        if self.template not in TEMPLATES:
            raise unknown("template", self.template, TEMPLATES)
        if self.listing not in (None, *LISTINGS):
            raise unknown("listing", self.listing, LISTINGS)

    @property
    def answer(self) -> str:
        """The right answer: `left`, `right`, `above`, `below`, `front` or `behind`."""
        earlier, later = AXES[self.scene.axis].answers
        return earlier if self.target < self.reference else later

    @property
    def opposite(self) -> str:
        return self.reversed().answer

    @property
    def text(self) -> str:
        """The words of the prompt, with the description if there is one."""
        return self._written()[0]

    @property
    def characters(self) -> Characters:
        # Where the text has `target`, `reference` and `options`; in a description, `arrangement` and `object N`.
        return self._written()[1]

    def reversed(self) -> Question:
        """Exchanges the roles of the target and the reference.

        Returns:
            The reversed question, which has the opposite answer.
        """
        return replace(self, target=self.reference, reference=self.target)

    def swapped(self) -> Question | None:
        # The same words about the scene in which the two objects have traded places.
        return None if self.scene.swap is None else replace(self.reversed(), scene=self.scene.swap)

    def _written(self) -> tuple[str, Characters]:
        """Stretches are noted as they are written, since a search would confuse "cup" with "cup holder"."""
        axis = AXES[self.scene.axis]
        fields = {
            "target": (self.scene.objects[self.target], "target"),
            "reference": (self.scene.objects[self.reference], "reference"),
            "option": (axis.answers[0], "options"),
            "other": (axis.answers[1], "options"),
        }
        form = TEMPLATES[self.template].replace("{choice}", axis.choice)
        if self.listing is not None:
            description, own = _description(self.scene, self.listing)
            form, fields = f"{description} {form}", fields | own
        text = ""
        characters: Characters = {}
        for literal, field, _, _ in Formatter().parse(form):
            text += literal
            if field is not None:
                words, label = fields[field]
                characters.setdefault(label, []).append((len(text), len(text) + len(words)))
                text += words
        return text, characters

    def __repr__(self) -> str:
        return short_repr(self, scene=self.scene.id, text=self.text, answer=self.answer)


def describe(scene: Scene, listing: Listing) -> str:
    form, fields = _description(scene, listing)
    return form.format(**{name: words for name, (words, _) in fields.items()})


def _description(scene: Scene, listing: Listing) -> tuple[str, dict[str, tuple[str, str]]]:
    """A format string, and each field's words and label."""
    axis, step = AXES[scene.axis], 1 if listing == "forward" else -1
    start, end = axis.ends[::step]
    objects = {f"object {place}": (name, f"object {place}") for place, name in enumerate(scene.objects)}
    fields = {
        "count": ("Two" if len(objects) == 2 else "Three", "count"),
        "line": (axis.line, "arrangement"),
        "direction": (f"from {start} to {end}", "arrangement"),
    }
    return _DESCRIPTION + ", ".join(f"{{{name}}}" for name in list(objects)[::step]) + ".", fields | objects
