"""What a family makes of one picture, and the user's choices that steer it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from jaxprobe.core.errors import InputError
from jaxprobe.prompts.geometry import Geometry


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


@dataclass(frozen=True)
class ImageLayout:
    text: str  # takes the place of the template's image marker; holds the image token once for each feature
    pixels: Any  # the pytree that the vision module takes
    geometry: Geometry
    processed: Callable[[], list[Image.Image]]  # the views exactly as the tower gets them
    rope_offsets: Int[np.ndarray, "token axis"] | None = None  # M-RoPE coordinates from the first image token


def as_pictures(
    tiles: Float[np.ndarray, "tile 3 height width"], mean: Sequence[float], std: Sequence[float]
) -> list[Image.Image]:
    """Normalised tiles, back in 8 bits."""
    values = (np.moveaxis(tiles, 1, -1) * np.asarray(std) + np.asarray(mean)) * 255
    return [Image.fromarray(tile) for tile in np.rint(values).clip(0, 255).astype(np.uint8)]
