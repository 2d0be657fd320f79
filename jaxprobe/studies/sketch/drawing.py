"""The `Sketch` record, its picture and its parts' masks, and scenes that are composed of single sketches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import numpy as np
import scipy.ndimage
from jaxtyping import Bool, Float
from PIL import Image, ImageDraw, ImageOps

from jaxprobe.errors import InputError, unknown
from jaxprobe.runs.examples import Drawn
from jaxprobe.util.files import digest
from jaxprobe.util.text import counted, short_repr

Stroke = Float[np.ndarray, "point 2"]  # x and y, with y growing downwards

SIZE = 512
MaskStyle = Literal["strokes", "filled"]
MASK_STYLES = get_args(MaskStyle)
_MAX_SIZE = 2048
_SUPERSAMPLING = 4
# As shares of the picture's side:
_MARGIN = 1 / 16
_LINE_WIDTH = 3 / 512
_MASK_WIDTH = 1 / 24  # one cell of a 24x24 grid

MAX_OBJECTS = 7
_CANVAS = 256.0
_CELLS = 3  # a side
_SIZES = (0.7, 0.95)  # of a cell


@dataclass(frozen=True, eq=False)
class Sketch:
    """A drawing, with its strokes in the order in which they were made.

    Attributes:
        id: Its file's name and its number there, as in `airplane-7`.
        category: In lower case with underscores, as in `coffee_cup`. A scene's category is `scene`.
        strokes: For each stroke, an array of its points' x and y. The y axis grows downwards.
        labels: For each stroke, its part or, in a scene, its object's class. It is empty for a stroke without one.
        kind: `parts` (one object, labelled by part), `scene` (labelled by class) or `object` (one unlabelled object,
            whose strokes all bear its name).
        canvas: The side of the square that it was drawn on. Without one, a picture is fitted to the strokes.

    Example:
        ```python
        strokes = np.array([[0.0, 0], [0, 9], [9, 9], [9, 0]]), np.array([[9.0, 2], [12, 4], [9, 6]])
        print(jp.sketch.Sketch("mine", "cup", strokes, ("body", "handle")).parts)
        ```
    """

    id: str
    category: str
    strokes: tuple[Stroke, ...]
    labels: tuple[str, ...]
    kind: Literal["parts", "scene", "object"] = "parts"
    canvas: float | None = None

    @property
    def name(self) -> str:
        """The category as a prompt words it."""
        return self.category.replace("_", " ")

    @property
    def parts(self) -> tuple[str, ...]:
        """The distinct labels, in the order of their first strokes."""
        return tuple(label for label in dict.fromkeys(self.labels) if label)

    def __repr__(self) -> str:
        return short_repr(
            self, counted(len(self.strokes), "stroke"), id=self.id, category=self.category, parts=self.parts
        )


def draw_sketch(sketch: Sketch, size: int = SIZE) -> Image.Image:
    """Renders a sketch as black, anti-aliased lines on a white square.

    An object is centred, with a margin of 1/16 of the side. A scene keeps its canvas.

    Args:
        sketch: The sketch.
        size: The square's side, up to 2,048 pixels. At 512, lines are 3 pixels wide.

    Returns:
        An RGB picture.

    Example:
        ```python
        jp.sketch.draw_sketch(jp.sketch.read_sketches("spg")[0]).save("sketch.png")
        ```
    """
    strokes = [stroke * _SUPERSAMPLING for stroke in _placed(sketch, size)]
    side = size * _SUPERSAMPLING
    ink = _inked(strokes, side, side * _LINE_WIDTH).reduce(_SUPERSAMPLING)
    return ImageOps.invert(ink).convert("RGB")


def drawn_sketch(sketch: Sketch, size: int = SIZE) -> Drawn:
    """`draw_sketch`, put off until an example's picture is needed."""
    shape = repr((size, sketch.canvas, [len(stroke) for stroke in sketch.strokes]))
    points = np.concatenate(sketch.strokes, dtype=np.float64).tobytes()
    return Drawn(f"{sketch.id}@{digest(shape, points)[:12]}", partial(draw_sketch, sketch, size))


def blank_canvas(size: int = SIZE) -> Drawn:
    return Drawn(f"blank@{size}", partial(Image.new, "RGB", (size, size), "white"))


def part_mask(
    sketch: Sketch, part: str, style: MaskStyle = "strokes", size: int = SIZE, width: float = _MASK_WIDTH
) -> Bool[np.ndarray, "size size"]:
    """Gives the segmentation mask of a sketch's part, or of a scene's object, in `draw_sketch`'s picture.

    Args:
        sketch: The sketch.
        part: One of `sketch.parts`.
        style: `strokes` thickens the part's strokes. `filled` also closes each of them and fills all that they enclose.
        size: The picture's side in pixels.
        width: The width of a thickened stroke, as a share of the picture's side.

    Returns:
        True for each pixel of the part.

    Example:
        ```python
        sketch = jp.sketch.read_sketches("spg")[0]
        print(jp.sketch.part_mask(sketch, sketch.parts[0], "filled").mean())
        ```
    """
    if style not in MASK_STYLES:
        raise unknown("mask style", style, MASK_STYLES)
    if part not in sketch.parts:
        raise unknown(f"part of {sketch.id}", part, sketch.parts)
    if not 0 < width <= 1:
        raise InputError(f"The mask's width is {width}. Give a share of the picture's side, above 0 and up to 1.")
    strokes = [stroke for stroke, label in zip(_placed(sketch, size), sketch.labels, strict=True) if label == part]
    mask = np.asarray(_inked(strokes, size, size * width, filled=style == "filled")) > 0
    return scipy.ndimage.binary_fill_holes(mask) if style == "filled" else mask


def _fitted(strokes: Iterable[Stroke], side: float) -> list[Stroke]:
    """The strokes around the origin, scaled so that the longer side of their box is `side`."""
    strokes = list(strokes)
    points = np.concatenate(strokes)
    low, high = points.min(axis=0), points.max(axis=0)
    return [(stroke - (low + high) / 2) * (side / ((high - low).max() or 1)) for stroke in strokes]


def _placed(sketch: Sketch, size: int) -> list[Stroke]:
    if not 1 <= size <= _MAX_SIZE:
        raise InputError(f"The picture's size is {size}. Give 1 to {_MAX_SIZE} pixels.")
    if sketch.canvas is not None:
        return [stroke * (size / sketch.canvas) for stroke in sketch.strokes]
    return [stroke + size / 2 for stroke in _fitted(sketch.strokes, size * (1 - 2 * _MARGIN))]


def _inked(strokes: list[Stroke], side: int, width: float, filled: bool = False) -> Image.Image:
    """White lines on black, with round ends and joints."""
    image = Image.new("L", (side, side))
    pen, pixels = ImageDraw.Draw(image), max(1, round(width))
    radius = (pixels - 1) / 2
    for stroke in strokes:
        points = [(x, y) for x, y in stroke.tolist()]
        if filled and len(points) > 2:
            pen.polygon(points, 255)
        pen.line(points * 2 if len(points) == 1 else points, 255, pixels)
        for x, y in points:
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), 255)
    return image


def compose_scenes(
    sketches: Sequence[Sketch], count: int, seed: int = 0, objects: Sequence[int] | None = None
) -> list[Sketch]:
    """Composes scenes from sketches of single objects, as a stand-in for FS-COCO.

    A scene's objects are of different categories, and lie in different cells of a 3x3 grid. An object's size does not
    depend on how many there are, so that it cannot pass for an effect of their number.

    Args:
        sketches: Sketches from SPG or Quick, Draw!.
        count: How many scenes to compose.
        seed: The seed for the objects, their places and their sizes.
        objects: The numbers of objects, which the scenes take in turn. By default they run from 1 to 7, or to the
            number of categories if that is less.

    Returns:
        The scenes, in which each stroke is labelled with its object's name.

    Example:
        ```python
        scenes = jp.sketch.compose_scenes(jp.sketch.read_sketches("spg"), count=2)
        print(scenes[1].parts)
        ```
    """
    by_category: dict[str, list[Sketch]] = {}
    for sketch in sketches:
        by_category.setdefault(sketch.category, []).append(sketch)
    if not sketches or any(sketch.kind == "scene" for sketch in sketches):
        raise InputError("Scenes are composed from sketches of single objects. Give SPG or Quick, Draw! sketches.")
    most = min(MAX_OBJECTS, len(by_category))
    objects = range(1, most + 1) if objects is None else objects
    if count < 1 or not objects or not all(1 <= number <= most for number in objects):
        raise InputError(
            f"Cannot compose {count} scenes of {list(objects)} objects from {len(by_category)} categories. "
            f"Ask for 1 scene or more, of 1 to {most} objects."
        )
    pools = [by_category[category] for category in sorted(by_category)]
    return [
        _scene(f"scene-{index}", pools, objects[index % len(objects)], np.random.default_rng([seed, index]))
        for index in range(count)
    ]


def _scene(name: str, pools: list[list[Sketch]], objects: int, random: np.random.Generator) -> Sketch:
    strokes: list[Stroke] = []
    labels: list[str] = []
    cell_side = _CANVAS / _CELLS
    for pool, cell in zip(random.permutation(len(pools))[:objects], random.permutation(_CELLS**2), strict=False):
        sketch = pools[pool][random.integers(len(pools[pool]))]
        size = random.uniform(*_SIZES)
        centre = np.array(divmod(cell, _CELLS)) + 0.5 + random.uniform(-0.5, 0.5, 2) * (_SIZES[1] - size)
        strokes += [stroke + centre * cell_side for stroke in _fitted(sketch.strokes, size * cell_side)]
        labels += [sketch.name] * len(sketch.strokes)
    return Sketch(name, "scene", tuple(strokes), tuple(labels), "scene", _CANVAS)
