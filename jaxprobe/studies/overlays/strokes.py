"""One mark of an overlay, in the picture's pixels, and the curve through its points.

A curve is a chain of cubic Béziers that is pinned at both ends and sharp at its corners.
"""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Bool, Float
from PIL import ImageColor

from jaxprobe.errors import InputError, unknown
from jaxprobe.util.text import briefer, counted

Point = tuple[float, float]
Kind = Literal["dot", "line", "curve", "arrow", "link", "box", "ellipse", "label"]

# The least and the most points of each kind. A link is a dashed arrow that joins two regions and marks none.
KINDS = {
    "dot": (1, 1),
    "line": (2, math.inf),
    "curve": (2, math.inf),
    "arrow": (2, math.inf),
    "link": (2, 2),
    "box": (2, 2),
    "ellipse": (1, 1),
    "label": (1, 1),
}
MAX_LABEL = 200
_LARGEST = 1e6  # pixels
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_COLOUR = re.compile(
    r"#([0-9a-f]{3,4}|[0-9a-f]{6}|[0-9a-f]{8})|rgba?\(\d{1,3},\d{1,3},\d{1,3}(,(0|1|1\.0+|0?\.\d{1,6}))?\)", re.ASCII
)

# Turns, in degrees.
_STRAIGHT = 3
_SQUARE = 60  # a corner, between level or upright sides or beside a straight run
_SHARP = 110  # a corner anywhere but on an oval or a three-point arc
_OVAL = 140  # the tip of a thin oval turns this far
_POLYGON = 5  # a closed stroke with no more vertices has straight sides
_NEARLY_CLOSED = 0.05  # the gap between such a stroke's ends, as a share of its extent
_LONGEST_HANDLE = 0.45  # of its chord, so that no t values can make a curve loop or overshoot


@dataclass(frozen=True)
class Stroke:
    """One mark of an overlay, in pixels of the upright picture, counted from its top left.

    Attributes:
        kind: A `line` has straight sides, and a `curve` is smooth. A `link` is a dashed arrow that joins two regions
            and marks none.
        points: Each is `(x, y)`. A box has two opposite corners. A dot, an ellipse and a label have their centre.
        id: A name for what the stroke marks.
        text: A label's words, or the caption of any other kind. It is cut at 200 characters, as is `id`.
        color: A CSS colour, by name, in hex or as `rgb(r,g,b)`.
        width: The pen's width. By default it suits the picture.
        size: The height of the text. By default it suits the picture.
        radii: An ellipse's radii along x and y. No other kind has them.
        t_values: When the pen passes each point of a curve. Without them, distances set its pace.

    Example:
        ```python
        box = jp.overlays.Stroke("box", ((20, 30), (140, 120)), text="cat 0.93", color="orange")
        ```
    """

    kind: Kind
    points: tuple[Point, ...]
    id: str = ""
    text: str = ""
    color: str | None = None
    width: float | None = None
    size: float | None = None
    radii: Point | None = None
    t_values: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise unknown("kind of stroke", self.kind, KINDS)
        least, most = KINDS[self.kind]
        if not least <= len(self.points) <= most:
            raise InputError(f"A {self.kind} takes {least}{'' if least == most else ' or more'} point(s).")
        if (self.kind == "ellipse") != (self.radii is not None):
            raise InputError("An ellipse, and no other stroke, has radii.")
        if self.color is not None and as_colour(self.color) is None:
            raise InputError(f"{self.color!r} is not a colour. Give a name, #rrggbb or rgb(r,g,b).")
        # Rounded as the SVG writes them, so that a saved overlay reads back the same.
        tidy = {
            "points": tuple((_pixels(x), _pixels(y)) for x, y in self.points),
            "id": one_line(self.id)[:MAX_LABEL].strip(),
            "text": one_line(self.text)[:MAX_LABEL].strip(),
            "color": None if self.color is None else as_colour(self.color),
            "width": None if self.width is None else _length(self.width),
            "size": None if self.size is None else _length(self.size),
            "radii": None if self.radii is None else tuple(map(_length, self.radii)),
            "t_values": tuple(map(float, self.t_values)),
        }
        if not all(abs(time) <= _LARGEST for time in self.t_values):
            raise InputError("A stroke's t values must be finite, and usually run from 0 to 1.")
        for name, value in tidy.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        parts = [repr(self.kind), repr(self.points) if len(self.points) <= 2 else counted(len(self.points), "point")]
        named = {"radii": self.radii, "id": self.id, "text": self.text, "color": self.color}
        parts += [f"{name}={briefer(value)}" for name, value in named.items() if value]
        return f"Stroke({', '.join(parts)})"

    def outline(self) -> Float[np.ndarray, "point 2"]:
        """Traces what is drawn.

        Returns:
            Points along the stroke, close enough to be joined by straight lines.
        """
        if self.radii is not None:
            angles = np.linspace(0, 2 * np.pi, 65)
            return self.points[0] + np.stack([np.cos(angles), np.sin(angles)], 1) * self.radii
        if self.kind == "box":
            (left, top), (right, bottom) = self.points
            return np.array([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)])
        if self.kind == "curve" and len(set(self.points)) > 1:
            return sample_curve(fit_curve(self.points, self.t_values))
        return np.array(self.points)

    def moved(self, dx: float, dy: float) -> Self:
        return replace(self, points=tuple((x + dx, y + dy) for x, y in self.points))

    def record(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "t_values"}


def one_line(text: str) -> str:
    """On one line, and without the characters that XML cannot hold."""
    return " ".join(_NOT_XML.sub("\ufffd", text).split())


def as_colour(text: str) -> str | None:
    """A CSS colour by name, in hex or as rgb(); None for anything else."""
    colour = "".join(text.lower().split())
    return colour if colour in ImageColor.colormap or _COLOUR.fullmatch(colour) else None


def _pixels(value: float) -> float:
    if not abs(value) <= _LARGEST:
        raise InputError(f"{value} is no number of pixels: it must lie within {_LARGEST:,.0f} of zero.")
    return round(float(value), 2) + 0.0  # never -0.0


def _length(value: float) -> float:
    if _pixels(value) <= 0:
        raise InputError(f"A width, size or radius must be above zero, not {value}.")
    return _pixels(value)


def fit_curve(points: Sequence[Point], times: Sequence[float] = ()) -> Float[np.ndarray, "segment 4 2"]:
    """One Bézier from each distinct point to the next. `times` says when the pen passes each point."""
    vertices, corners = find_corners(points)
    if len(vertices) < 2:
        return np.zeros((0, 4, 2))
    if are_usable_times(points, times):
        steps = np.diff(times)[_moves(points)]
    else:
        steps = np.sqrt(np.linalg.norm(np.diff(vertices, axis=0), axis=1))
    if not corners[0]:  # a smooth loop borrows a neighbour from each end
        around, half_turn = np.concatenate([vertices[-2:-1], vertices, vertices[1:2]]), np.pi / len(steps)
        roundness = 1 / (np.cos(half_turn) * np.cos(half_turn / 2) ** 2)  # makes a regular polygon a circle
        return _through(around, np.pad(steps, 1, "wrap"), roundness)[1:-1]
    runs = itertools.pairwise(np.flatnonzero(corners))
    return np.concatenate([_through(vertices[first : last + 1], steps[first:last]) for first, last in runs])


def are_usable_times(points: Sequence[Point], times: Sequence[float]) -> bool:
    """Time may stand still or step back at a doubled point, but must advance whenever the pen moves."""
    return len(times) == len(points) and bool(np.all(np.diff(times)[_moves(points)] > 1e-6))


def find_corners(points: Sequence[Point]) -> tuple[Float[np.ndarray, "vertex 2"], Bool[np.ndarray, " vertex"]]:
    """The points without their repeats, and which are corners. The ends are, unless they join in a smooth loop."""
    firsts = np.flatnonzero(np.concatenate([[True], _moves(points)]))
    vertices, doubled = np.asarray(points, float)[firsts], np.diff(firsts, append=len(points)) > 1
    closed = len(vertices) > 3 and np.array_equal(vertices[0], vertices[-1])
    gap, extent = np.linalg.norm(vertices[0] - vertices[-1]), np.linalg.norm(np.ptp(vertices, axis=0))
    if len(vertices) < 3 or (3 < len(vertices) <= _POLYGON + 1 and gap <= _NEARLY_CLOSED * extent):
        return vertices, np.ones(len(vertices), bool)

    bearings = _bearings(vertices)
    bearings = np.pad(bearings, 1, "wrap") if closed else bearings
    signed = _signed_turns(bearings)
    turn, on_axis = np.abs(signed), np.abs((bearings + 45) % 90 - 45) < _STRAIGHT
    straight = np.pad(turn < _STRAIGHT, 1)
    squared = (on_axis[:-1] & on_axis[1:]) | straight[:-2] | straight[2:]
    is_oval = len(vertices) == 3 or (closed and (np.all(signed > 0) or np.all(signed < 0)))
    sharp = (turn >= (_OVAL if is_oval else _SHARP)) | ((turn >= _SQUARE) & squared)
    corners = doubled | (sharp if closed else np.pad(sharp, 1))
    corners[[0, -1]] = not closed or corners.any()
    return vertices, corners


def turns(vertices: Float[np.ndarray, "vertex 2"]) -> Float[np.ndarray, " inner"]:
    """How many degrees the pen turns at each vertex between the ends."""
    return np.abs(_signed_turns(_bearings(vertices)))


def sample_curve(segments: Float[np.ndarray, "segment 4 2"], count: int = 16) -> Float[np.ndarray, "point 2"]:
    t = np.linspace(0, 1, count)[:, None]
    bernstein = np.array([1, 3, 3, 1]) * t ** np.arange(4) * (1 - t) ** np.arange(3, -1, -1)
    return (bernstein @ segments).reshape(-1, 2)


def _through(
    vertices: Float[np.ndarray, "vertex 2"], steps: Float[np.ndarray, " segment"], roundness: float = 1
) -> Float[np.ndarray, "segment 4 2"]:
    """The pen's velocity at a vertex is that of the parabola through it and its neighbours."""
    velocity = np.gradient(vertices, np.cumsum([0, *steps]), axis=0, edge_order=2 if len(vertices) > 2 else 1)
    handles = np.stack([velocity[:-1], velocity[1:]]) * steps[:, None] * roundness / 3
    limit = _LONGEST_HANDLE * np.linalg.norm(np.diff(vertices, axis=0), axis=1, keepdims=True)
    handles *= limit / np.maximum(np.linalg.norm(handles, axis=-1, keepdims=True), limit)
    # An end's extrapolated velocity can point backwards, which would draw a hook.
    for side in (0, -1):
        handles[side, side] *= handles[side, side] @ np.diff(vertices, axis=0)[side] > 0
    return np.stack([vertices[:-1], vertices[:-1] + handles[0], vertices[1:] - handles[1], vertices[1:]], 1)


def _moves(points: Sequence[Point]) -> Bool[np.ndarray, " step"]:
    return np.any(np.diff(np.asarray(points, float), axis=0) != 0, axis=1)


def _bearings(vertices: Float[np.ndarray, "vertex 2"]) -> Float[np.ndarray, " side"]:
    dx, dy = np.diff(vertices, axis=0).T
    return np.degrees(np.arctan2(dy, dx))


def _signed_turns(bearings: Float[np.ndarray, " side"]) -> Float[np.ndarray, " inner"]:
    return (np.diff(bearings) + 180) % 360 - 180
