"""How a picture is fitted to a tower, and where each image token lies in it. Only this module knows about crops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image

from jaxprobe.errors import InputError, InputWarning, unknown
from jaxprobe.nn.vit import VitConfig
from jaxprobe.util.text import counted, short_repr

Box = Sequence[float]  # left, top, right, bottom, in pixels of the upright picture
THUMBNAIL = -1
View = Literal["all", "tiles", "thumbnail"]
VIEWS: tuple[str, ...] = get_args(View)
_TOUCH = 1e-6  # rectangles that only share an edge, up to rounding, do not overlap


class CroppedWarning(InputWarning):
    """The warning that part of a box or region lies where the picture was cropped, so the model does not see it."""


def grid_rectangles(rows: int, columns: int, box: Box) -> Float[np.ndarray, "token 4"]:
    """`box` cut into cells, in raster order. It reaches past the picture where that was padded."""
    xs, ys = np.linspace(box[0], box[2], columns + 1), np.linspace(box[1], box[3], rows + 1)
    return np.stack([*np.meshgrid(xs[:-1], ys[:-1]), *np.meshgrid(xs[1:], ys[1:])], -1).reshape(-1, 4)


@dataclass(frozen=True, eq=False)
class Grid:
    """Where the rows of image tokens end. Two are equal if they agree wherever neither is padding."""

    steps: Float[np.ndarray, " token"]  # 1 to the right, otherwise 0 or -1; NaN beside a token without pixels

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Grid)
            and len(self.steps) == len(other.steps)
            and not np.any(np.abs(self.steps - other.steps) > 0)
        )


@dataclass(frozen=True)
class Geometry:
    """Where each image token lies in its picture. `prompt.geometry()` returns one.

    Attributes:
        size: The width and height of the upright picture, in pixels.
        rectangles: Each image token's left, top, right and bottom in those pixels, as `[token, 4]`. They are NaN for
            tokens without pixels, which are row breaks and padding.
        views: The number of each token's tile, or -1 in a thumbnail. An untiled picture is tile 0.
    """

    size: tuple[int, int]
    rectangles: Float[np.ndarray, "token 4"]
    views: Int[np.ndarray, " token"]

    @classmethod
    def clipped(
        cls, size: tuple[int, int], rectangles: Float[np.ndarray, "token 4"], views: Int[np.ndarray, " token"] | int = 0
    ) -> Geometry:
        inside = np.clip(rectangles, 0, size * 2)
        inside[~np.all(inside[:, 2:] - inside[:, :2] > _TOUCH, -1)] = np.nan
        return cls(size, inside, np.broadcast_to(views, len(inside)))

    def in_view(self, view: str) -> Bool[np.ndarray, " token"]:
        if view not in VIEWS:
            raise unknown("view", view, VIEWS)
        has_pixels, thumbnail = ~np.isnan(self.rectangles[:, 0]), self.views == THUMBNAIL
        if view == "all" or not thumbnail.any():
            return has_pixels
        return has_pixels & (thumbnail == (view == "thumbnail"))

    def box_cover(self, box: Box) -> Float[np.ndarray, " token"]:
        # The share of each token's rectangle that lies inside `box`.
        if len(box) != 4 or not (box[0] < box[2] and box[1] < box[3]):
            raise InputError(
                f"A box is (left, top, right, bottom) in pixels, with left < right and top < bottom: {box}."
            )
        sides = np.minimum(self.rectangles[:, 2:], box[2:]) - np.maximum(self.rectangles[:, :2], box[:2])
        return np.nan_to_num(np.where(sides > _TOUCH, sides, 0).prod(-1) / self.areas)

    def mask_cover(self, mask: Bool[np.ndarray, "height width"]) -> Float[np.ndarray, " token"]:
        # The share of each token's pixels that `mask` marks.
        if mask.shape != self.size[::-1]:
            raise InputError(f"The mask has shape {mask.shape}; the picture's [height, width] is {self.size[::-1]}.")
        cover = np.zeros(len(self.rectangles))
        for token in np.flatnonzero(self.in_view("all")):
            left, top, right, bottom = self.rectangles[token]
            cover[token] = mask[_pixels(top, bottom, at_least_one=True), _pixels(left, right, at_least_one=True)].mean()
        return cover

    def box_cropped(self, box: Box) -> float:
        # The share of the part of `box` in the picture that the model does not see.
        inside, seen = np.clip(box, 0, self.size * 2), np.clip(box, *np.tile(self._seen.reshape(2, 2), 2))
        return float(1 - np.prod(seen[2:] - seen[:2]) / np.prod(inside[2:] - inside[:2]))

    def mask_cropped(self, mask: Bool[np.ndarray, "height width"]) -> float:
        # The share of the marked pixels that the model does not see.
        left, top, right, bottom = self._seen
        return float(1 - mask[_pixels(top, bottom), _pixels(left, right)].sum() / mask.sum())

    @property
    def _seen(self) -> Float[np.ndarray, " 4"]:
        """The box around all tokens."""
        return np.concatenate([np.nanmin(self.rectangles[:, :2], 0), np.nanmax(self.rectangles[:, 2:], 0)])

    def paint(
        self, values: Float[np.ndarray, " token"], view: str = "all", size: tuple[int, int] | None = None
    ) -> Float[np.ndarray, "height width"]:
        # Each token's value over its rectangle; NaN where the model saw nothing. Tiles and thumbnail add up, the
        # coarser one scaled down by its cells' area so that its mass is kept.
        width, height = size or self.size
        rectangles = self.rectangles * ((width / self.size[0], height / self.size[1]) * 2)
        canvas, seen = np.zeros((height, width), np.float32), np.zeros((height, width), bool)
        layers = [self.in_view(view) & ((self.views == THUMBNAIL) == thumbnail) for thumbnail in (False, True)]
        cell_areas = [(tokens, self.areas[tokens].max()) for tokens in layers if tokens.any()]
        for tokens, area in cell_areas:
            weight = min(finest for _, finest in cell_areas) / area
            for (left, top, right, bottom), value in zip(rectangles[tokens], values[tokens], strict=True):
                cell = _pixels(top, bottom), _pixels(left, right)
                canvas[cell] += value * weight
                seen[cell] = True
        return np.where(seen, canvas, np.float32(np.nan))

    @property
    def grid(self) -> Grid:
        return Grid(np.sign(np.diff(self.rectangles[:, 0]).round(6)))

    @property
    def areas(self) -> Float[np.ndarray, " token"]:
        return (self.rectangles[:, 2:] - self.rectangles[:, :2]).prod(-1)

    def __repr__(self) -> str:
        tiles = counted(len(set(self.views[self.views != THUMBNAIL].tolist())), "tile")
        views = tiles + " and a thumbnail" * (THUMBNAIL in self.views)
        return short_repr(self, f"{counted(len(self.views), 'token')} in {views}", size=self.size)


def _pixels(low: float, high: float, at_least_one: bool = False) -> slice:
    """The pixels whose centres lie between `low` and `high`."""
    first, last = (int(np.ceil(edge - 0.5 - _TOUCH)) for edge in (low, high))
    middle = int((low + high) / 2)
    return slice(middle, middle + 1) if at_least_one and first == last else slice(first, last)


def _shares(low: float, high: float, parts: int, length: int) -> tuple[slice, Float[np.ndarray, "pixel part"]]:
    """The pixels between `low` and `high`, and the share of each of that stretch's equal parts that falls in each."""
    first, last = max(0, int(np.floor(low + _TOUCH))), min(length, int(np.ceil(high - _TOUCH)))
    edges, pixels = np.linspace(low, high, parts + 1), np.arange(first, last)[:, None]
    overlaps = np.minimum(pixels + 1, edges[1:]) - np.maximum(pixels, edges[:-1])
    return slice(first, last), np.maximum(overlaps, 0) * parts / (high - low)


ImageFit = Literal["crop", "pad", "stretch"]
FITS: tuple[str, ...] = get_args(ImageFit)
_LARGEST_CANVAS = 2**28  # pixels


def frame_box(size: tuple[int, int], resized: tuple[int, int], frame: tuple[int, int]) -> Box:
    """The frame in the picture's pixels, when the picture is `resized` and centred in it. Sizes are (width, height).

    An odd pixel of padding, or of cropping, falls on the right or at the bottom.
    """
    starts = [int((inner - outer) / 2) for inner, outer in zip(resized, frame, strict=True)]
    edges = [*starts, *(start + outer for start, outer in zip(starts, frame, strict=True))]
    return [edge * own / inner for edge, own, inner in zip(edges, size * 2, resized * 2, strict=True)]


def fit_square(
    picture: Image.Image, fit: str, side: int, mean: Sequence[float], resample: int = Image.Resampling.BICUBIC
) -> tuple[Image.Image, Box]:
    """The square and its box in the picture's pixels. Padding has the `mean` colour, given from 0 to 1."""
    size, square = picture.size, (side, side)
    if fit == "stretch":
        return picture.resize(square, resample), (0, 0, *size)
    if fit == "crop":
        width, height = (int(side * edge / min(size)) for edge in size)
        box = frame_box(size, (width, height), square)
        if width * height > _LARGEST_CANVAS:  # a sliver: resize only what is kept
            return picture.resize(square, resample, (box[0], box[1], box[2], box[3])), box
        left, top = (width - side) // 2, (height - side) // 2
        return picture.resize((width, height), resample).crop((left, top, left + side, top + side)), box
    if max(size) ** 2 > _LARGEST_CANVAS:  # a panorama: shrink before padding
        picture = picture.reduce(max(size) // 4096)
    frame = (max(picture.size),) * 2
    canvas = Image.new("RGB", frame, tuple(int(channel * 255) for channel in mean))
    canvas.paste(picture, ((canvas.width - picture.width) // 2, (canvas.height - picture.height) // 2))
    return canvas.resize(square, resample), frame_box(size, picture.size, canvas.size)


@dataclass(frozen=True)
class Preprocessing:
    """Overrides of a checkpoint's defaults; None keeps the default."""

    max_image_tokens: int | None = None
    image_fit: str | None = None
    system_prompt: str | None = None
    template: str | None = None

    def check_budget(self, fewest: int) -> None:
        if self.max_image_tokens is not None and self.max_image_tokens < fewest:
            raise InputError(
                f"This model needs at least {fewest} tokens an image, and max-image-tokens is "
                f"{self.max_image_tokens}. Raise it to {fewest}."
            )


def thumbnail_first(count: int) -> list[int]:
    """The numbers of `count` views. One that stands alone is tile 0."""
    return [THUMBNAIL, *range(count - 1)] if count > 1 else [0]


class PatchPlaces(NamedTuple):
    """Where each of the vision tower's positions lies in the picture, or past its edge. A class token has NaN."""

    rectangles: Float[np.ndarray, "position 4"]
    views: Int[np.ndarray, " position"]

    @classmethod
    def of_tiles(cls, tower: VitConfig, boxes: Sequence[Box], views: Any) -> PatchPlaces:
        class_token = np.full((int(tower.class_token), 4), np.nan)
        tiles = [np.concatenate([class_token, grid_rectangles(tower.grid, tower.grid, box)]) for box in boxes]
        return cls(np.concatenate(tiles), np.repeat(views, len(tiles[0])))

    @classmethod
    def of_squares(cls, size: tuple[int, int], rows: int, columns: int, side: int) -> PatchPlaces:
        """For a whole picture whose tokens are squares of `side` by `side` patches, listed token by token."""
        grid = grid_rectangles(rows * side, columns * side, (0, 0, *size)).reshape(rows, side, columns, side, 4)
        return cls(grid.swapaxes(1, 2).reshape(-1, 4), np.zeros(rows * columns * side**2, int))


@dataclass(frozen=True)
class ImageLayout:
    text: str  # takes the place of the template's image marker; holds the image token once for each feature
    pixels: Any  # the pytree that the vision module takes
    geometry: Geometry
    processed: Callable[[], list[Image.Image]]  # the views exactly as the tower gets them
    patches: Callable[[], PatchPlaces]
    rope_offsets: Int[np.ndarray, "token axis"] | None = None  # M-RoPE coordinates from the first image token

    @cached_property
    def patch_geometry(self) -> Geometry:
        return Geometry.clipped(self.geometry.size, *self.patches())

    def paint_pixels(
        self, values: Float[np.ndarray, "position side side"], view: str, size: tuple[int, int] | None
    ) -> Float[np.ndarray, "height width"]:
        """Each value of the tower's pixels, shared by area among the picture's. Those of padding are left out."""
        geometry, (width, height) = self.patch_geometry, size or self.geometry.size
        scale = np.tile(np.divide((width, height), geometry.size), 2)
        canvas, seen, shown = (
            np.zeros((height, width), np.float32),
            np.zeros((height, width), bool),
            geometry.in_view(view),
        )
        for (left, top, right, bottom), own in zip(
            self.patches().rectangles[shown] * scale, values[shown], strict=True
        ):
            (rows, down), (columns, across) = (
                _shares(top, bottom, len(own), height),
                _shares(left, right, len(own), width),
            )
            canvas[rows, columns] += down @ own @ across.T
            seen[rows, columns] = True
        return np.where(seen, canvas, np.float32(np.nan))

    def patches_of(self, tokens: Bool[np.ndarray, " token"]) -> Bool[np.ndarray, " position"]:
        """The tower's positions that lie within these image tokens, in the tokens' own tiles."""
        patches, found = self.patch_geometry, np.zeros(len(self.patch_geometry.views), bool)
        centres = (patches.rectangles[:, :2] + patches.rectangles[:, 2:]) / 2
        for rectangle, view in zip(self.geometry.rectangles[tokens], self.geometry.views[tokens], strict=True):
            found |= (patches.views == view) & ((rectangle[:2] < centres) & (centres < rectangle[2:])).all(-1)
        return found


def as_pictures(
    tiles: Float[np.ndarray, "tile 3 height width"], mean: Sequence[float], std: Sequence[float]
) -> list[Image.Image]:
    """Normalised tiles, back in 8 bits."""
    values = (np.moveaxis(tiles, 1, -1) * np.asarray(std) + np.asarray(mean)) * 255
    return [Image.fromarray(tile) for tile in np.rint(values).clip(0, 255).astype(np.uint8)]
