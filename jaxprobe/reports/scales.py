"""Colour scales, for cells on a page and for maps over a picture."""

from dataclasses import dataclass
from typing import Self

import matplotlib
import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.colors import Colormap, LinearSegmentedColormap, to_hex, to_rgba

_NEGATIVE, _POSITIVE, _UNSIGNED = "#1c64c8", "#d1202f", "#f76707"
_MOST_OPAQUE = 0.85
UNDER_WORDS = 0.6  # the strength of a tint over which words must stay legible
_FULL_SHARE = 0.5  # of a head's attention, from which the picture gets the full colour


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    signed: bool

    @classmethod
    def covering(cls, values: Float[np.ndarray, "..."], signed: bool) -> Self:
        """A signed scale is symmetric, so that white is always zero."""
        finite = values[np.isfinite(values)].astype(float)
        if signed:
            largest = float(np.abs(finite).max(initial=0)) or 1.0
            return cls(-largest, largest, signed)
        high = float(finite.max()) if finite.size else 0.0
        low = float(finite.min(initial=0))
        return cls(low, high if high > low else low + 1, signed)

    @property
    def colormap(self) -> Colormap:
        return matplotlib.colormaps["RdBu_r" if self.signed else "viridis"].with_extremes(bad="#b8bcc4")

    def tint(self, strength: float = 1.0) -> Colormap:
        """For a map over a grey picture. It is clear at zero, or at the low end of an unsigned scale."""
        opacity = _MOST_OPAQUE * strength
        stops = [(0.0, to_rgba(_UNSIGNED, 0)), (1.0, to_rgba(_UNSIGNED, opacity))]
        if self.signed:
            stops = [(0, to_rgba(_NEGATIVE, opacity)), (0.5, to_rgba(_NEGATIVE, 0))]
            stops += [(0.5, to_rgba(_POSITIVE, 0)), (1, to_rgba(_POSITIVE, opacity))]
        return LinearSegmentedColormap.from_list("tint", stops).with_extremes(bad=(0, 0, 0, 0.45))

    def paint(
        self, values: Float[np.ndarray, "*cells"], colormap: Colormap | None = None
    ) -> UInt8[np.ndarray, "*cells 4"]:
        return (colormap or self.colormap)((values.astype(float) - self.low) / (self.high - self.low), bytes=True)


def attention_strength(share: Float[np.ndarray, "*rows"] | float) -> Float[np.ndarray, "*rows"]:
    """How strongly to colour attention that puts this share on the picture.

    A scale that only spanned each map would light up a head that hardly looks at the picture at all.
    """
    return np.sqrt(np.clip(np.nan_to_num(share) / _FULL_SHARE, 0, 1))


def css_colours(colormap: Colormap, count: int = 17) -> list[str]:
    return [to_hex(colour, keep_alpha=True) for colour in colormap(np.linspace(0, 1, count))]
