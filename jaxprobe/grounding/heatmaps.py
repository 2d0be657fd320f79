"""From the attention rows of a few heads to a heatmap, a mask, a box and a point."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import scipy.ndimage
import scipy.sparse
from jaxtyping import Bool, Float
from scipy.spatial import ConvexHull

from jaxprobe.errors import unknown
from jaxprobe.prompts.geometry import Geometry
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.util.text import short_repr

Preset = Literal["paper", "kang"]
PRESETS = get_args(Preset)
EIGHT_NEIGHBOURS = np.ones((3, 3), bool)
ROUNDING = 1e-5  # of a map's mean; a flat map must not gain a foreground from it
_PERCENTILE = 80
_SIGMA, _RADIUS = 1, 3  # in cells

Point = tuple[float, float]
Box = tuple[float, float, float, float]


@dataclass(frozen=True, eq=False)
class Cells:
    """A grid over the part of a picture that the model saw. Its edges are in pixels."""

    size: tuple[int, int]  # the picture's width and height
    xs: Float[np.ndarray, " column_edge"]
    ys: Float[np.ndarray, " row_edge"]

    @classmethod
    def of(cls, geometry: Geometry) -> Cells:
        """The finest grid of a picture's tokens: all its tiles, side by side."""
        rectangles = geometry.rectangles[geometry.in_view("tiles")]
        return cls(geometry.size, _edges(rectangles[:, ::2]), _edges(rectangles[:, 1::2]))

    @classmethod
    def spanning(cls, size: tuple[int, int], shape: tuple[int, ...]) -> Cells:
        return cls(size, np.linspace(0, size[0], shape[1] + 1), np.linspace(0, size[1], shape[0] + 1))

    def gather(
        self, geometry: Geometry, values: Float[np.ndarray, "*batch token"]
    ) -> Float[np.ndarray, "*batch row column"]:
        """Each token's value, shared by area among the cells that it covers, so a thumbnail adds to its tiles."""
        seen = geometry.in_view("all")
        down, across = (
            _shares(geometry.rectangles[seen, 1::2], self.ys),
            _shares(geometry.rectangles[seen, ::2], self.xs),
        )
        rows, columns = down.shape[1], across.shape[1]
        spread = scipy.sparse.kron(down, np.ones((1, columns))).multiply(scipy.sparse.hstack([across] * rows))
        flat = np.asarray(values, np.float32)[..., seen].reshape(-1, spread.shape[0])
        return np.asarray(flat @ spread.astype(np.float32)).reshape(*values.shape[:-1], rows, columns)

    def to_pixels(self, grid: Float[np.ndarray, "row column"]) -> Float[np.ndarray, "height width"]:
        """Bilinear between the cells' centres, and 0 where the model saw nothing."""
        down, across = self._interpolation
        return down @ np.asarray(grid, np.float32) @ across.T

    def cover(self, mask: Bool[np.ndarray, "height width"]) -> Float[np.ndarray, "row column"]:
        """The share of the pixels around each cell's centre that the mask marks."""
        down, across = self._interpolation
        pixels = np.outer(down.sum(0), across.sum(0))
        return down.T @ mask.astype(np.float32) @ across / np.where(pixels > 0, pixels, 1)

    @cached_property
    def _interpolation(self) -> tuple[Float[np.ndarray, "height row"], Float[np.ndarray, "width column"]]:
        return _tents(self.ys, self.size[1]), _tents(self.xs, self.size[0])


@dataclass(frozen=True, eq=False)
class Grounding:
    """Where something is, in pixels of the upright picture. A flat map has an empty mask, no box and no point."""

    cells: Cells
    grid: Float[np.ndarray, "row column"]
    preset: str = "paper"

    def __post_init__(self) -> None:
        check_preset(self.preset)

    @property
    def heatmap(self) -> Float[np.ndarray, "height width"]:
        """The heads' combined attention, interpolated to the picture's pixels."""
        return self.cells.to_pixels(self.grid)

    @property
    def mask(self) -> Bool[np.ndarray, "height width"]:
        """The pixels of the cells that pass the preset's cut."""
        return self.cells.to_pixels(self._foreground) > 0.5

    @property
    def point(self) -> Point | None:
        """The centre of the strongest cell, as x and y."""
        if self._peak is None:
            return None
        row, column = self._peak
        return float(self.cells.xs[column : column + 2].mean()), float(self.cells.ys[row : row + 2].mean())

    @property
    def box(self) -> Box | None:
        """Left, top, right and bottom of one patch of the mask.

        It is the patch with the point or, for the preset `kang`, the one with the largest convex hull.
        """
        labels, count = scipy.ndimage.label(self._foreground, EIGHT_NEIGHBOURS)
        if not count or self._peak is None:
            return None
        label = labels[self._peak]
        if self.preset == "kang":
            label = max(range(1, count + 1), key=lambda own: _hull_area(labels == own))
        rows, columns = scipy.ndimage.find_objects(labels)[label - 1]
        xs, ys = self.cells.xs.tolist(), self.cells.ys.tolist()
        return xs[columns.start], ys[rows.start], xs[columns.stop], ys[rows.stop]

    @cached_property
    def _foreground(self) -> Bool[np.ndarray, "row column"]:
        if self._peak is None:
            return np.zeros(self.grid.shape, bool)
        cut = np.percentile(self.grid, _PERCENTILE) if self.preset == "paper" else self.grid.mean(dtype=float)
        # Strictly above, since most cells may be zero; but a plateau at the top, as in a saved mask, is kept.
        return (self.grid > cut) | (self.grid == self.grid.max())

    @cached_property
    def _peak(self) -> tuple[int, int] | None:
        """Of tied cells, the one nearest their middle: the first would favour the top left."""
        low, high = float(self.grid.min()), float(self.grid.max())
        if high - low <= ROUNDING * abs(high):
            return None
        tied = np.argwhere(self.grid == high)
        row, column = tied[np.argmin(((tied - tied.mean(0)) ** 2).sum(1))]
        return int(row), int(column)

    def __repr__(self) -> str:
        return short_repr(self, point=self.point, box=self.box, grid=self.grid, preset=self.preset)


def from_rows(
    prompt: Prompt, rows: Float[np.ndarray, "head position"], preset: str = "paper", image: int | None = None
) -> Grounding:
    """`rows` are the chosen heads' attention from one query token to all of the prompt's positions."""
    placed = prompt.notes.placed(image)
    cells = Cells.of(placed.layout.geometry)
    maps = cells.gather(placed.layout.geometry, np.asarray(rows)[:, placed.positions])
    return Grounding(cells, combine(maps, preset), preset)


def combine(maps: Float[np.ndarray, "head row column"], preset: str) -> Float[np.ndarray, "row column"]:
    """`paper`: the maximum of the maps, each less its mean, rectified and blurred. `kang`: the sum, blurred."""
    check_preset(preset)
    maps = above_mean(maps) if preset == "paper" else np.asarray(maps, np.float32)
    blurred = scipy.ndimage.gaussian_filter(maps, _SIGMA, radius=_RADIUS, axes=(1, 2))
    return blurred.max(0, initial=0) if preset == "paper" else blurred.sum(0)


def above_mean(maps: Float[np.ndarray, "*batch row column"]) -> Float[np.ndarray, "*batch row column"]:
    maps = np.asarray(maps, np.float32)
    mean = maps.mean((-2, -1), keepdims=True, dtype=float).astype(np.float32)
    excess = maps - mean
    return excess * (excess > ROUNDING * mean)


def check_preset(preset: str) -> None:
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)


def _edges(spans: Float[np.ndarray, "token 2"]) -> Float[np.ndarray, " edge"]:
    edges = np.unique(spans)
    return edges[np.r_[True, np.diff(edges) > 1e-6]]  # neighbouring tiles may round their shared edge differently


def _shares(spans: Float[np.ndarray, "token 2"], edges: Float[np.ndarray, " edge"]) -> scipy.sparse.csr_array:
    overlap = np.diff(np.clip(edges, spans[:, :1], spans[:, 1:])) / np.diff(spans)
    return scipy.sparse.csr_array(np.where(overlap > 1e-6, overlap, 0))


def _tents(edges: Float[np.ndarray, " edge"], length: int) -> Float[np.ndarray, "pixel cell"]:
    pixels, cells = np.arange(length) + 0.5, np.arange(len(edges) - 1)
    place = np.interp(pixels, (edges[:-1] + edges[1:]) / 2, cells)
    seen = (edges[0] <= pixels) & (pixels <= edges[-1])
    return (np.maximum(1 - np.abs(place[:, None] - cells), 0) * seen[:, None]).astype(np.float32)


def _hull_area(patch: Bool[np.ndarray, "row column"]) -> float:
    corners = np.argwhere(patch)[:, None] + [(0, 0), (0, 1), (1, 0), (1, 1)]
    return ConvexHull(corners.reshape(-1, 2)).volume
