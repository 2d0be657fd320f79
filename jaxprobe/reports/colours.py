"""Colour scales, and pictures as text that a page can hold."""

import base64
from dataclasses import dataclass
from typing import Self

import matplotlib
import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.colors import Colormap, to_hex
from PIL import Image

from jaxprobe.runs.views import image_bytes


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
            reach = float(np.abs(finite).max(initial=0)) or 1.0
            return cls(-reach, reach, signed)
        high = float(finite.max()) if finite.size else 0.0
        low = float(finite.min(initial=0))
        return cls(low, high if high > low else low + 1, signed)

    @property
    def colormap(self) -> Colormap:
        return matplotlib.colormaps["RdBu_r" if self.signed else "viridis"].with_extremes(bad="#b8bcc4")

    @property
    def gradient(self) -> str:
        return f"linear-gradient(to right, {', '.join(map(to_hex, self.colormap(np.linspace(0, 1, 17))))})"

    def paint(self, values: Float[np.ndarray, "*cells"]) -> UInt8[np.ndarray, "*cells 4"]:
        return self.colormap((values.astype(float) - self.low) / (self.high - self.low), bytes=True)


def data_uri(image: Image.Image, format: str = "png") -> str:
    return f"data:image/{format};base64,{base64.b64encode(image_bytes(image, format)).decode()}"
