"""The figure of values, or of the lens's words, over a prompt's picture."""

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from PIL import Image

from jaxprobe.prompts.labelled import TokenValues
from jaxprobe.reports.figures import panels, plain
from jaxprobe.reports.scales import UNDER_WORDS, Scale, attention_strength
from jaxprobe.util.display import shrunk
from jaxprobe.util.text import share_in_words, visible

_MOST_PANELS = 6
_SIDE = 768  # pixels
_WORD_WIDTH, _WORD_LENGTH = 0.5, 8  # in inches and in characters
_ALONE, _AMONG_OTHERS, _WIDEST = 3.6, 2.6, 14  # a panel's width in inches


def _greyed(picture: Image.Image, darkest: int) -> Image.Image:
    """So that every colour over it is data."""
    return picture.convert("L").point(lambda level: darkest + level * (250 - darkest) / 255).convert("RGB")


def _lay_over(
    axes: Axes,
    background: Image.Image,
    size: tuple[int, int],
    values: Float[np.ndarray, "height width"],
    scale: Scale,
    strength: float,
) -> AxesImage:
    """The axes count in the pixels of a picture of this size."""
    extent = (0, size[0], size[1], 0)
    axes.imshow(background, extent=extent)
    axes.set(xticks=[], yticks=[])
    return axes.imshow(
        values, scale.tint(strength), vmin=scale.low, vmax=scale.high, extent=extent, interpolation="nearest"
    )


def map_over_picture(picture: Image.Image, values: Float[np.ndarray, "height width"], ax: Axes | None) -> Figure:
    figure, (axes,) = panels(1, 1, _ALONE, _ALONE * min(picture.height / picture.width, 2) + 0.25, ax)
    scale = Scale.covering(values, signed=bool((values < 0).any()))
    image = _lay_over(axes, _greyed(shrunk(picture, _SIDE), 50), picture.size, values, scale, 1)
    figure.colorbar(image, ax=axes, label="value", shrink=0.8)
    return figure


def over_picture(picture: Image.Image, found: TokenValues, ax: Axes | None) -> Figure:
    chosen = np.unique(np.linspace(0, len(found.titles) - 1, _MOST_PANELS).round().astype(int))
    background, (width, height) = _greyed(shrunk(picture, _SIDE), 50 if found.words is None else 110), picture.size
    maps = [found.geometry.paint(found.values[row], found.view, background.size) for row in chosen]
    scale = Scale.covering(np.stack(maps), found.signed)
    inches = _ALONE if len(chosen) == 1 else _AMONG_OTHERS
    if found.words is not None:
        scale, (left, _, right, _) = Scale(0, 1, False), found.geometry.rectangles[found.shown].T
        inches = float(np.clip(_WORD_WIDTH * width / np.median(right - left), inches, _WIDEST))
    columns = int(np.clip(9 // inches, 1, 2 if len(chosen) == 4 else 3))
    figure, axes = panels(len(chosen), columns, inches, inches * min(height / width, 2) + 0.25, ax)
    strength = 1 if found.share is None else float(attention_strength(found.share))
    for own, row, values in zip(axes, chosen, maps, strict=True):
        image = _lay_over(
            own, background, picture.size, values, scale, strength if found.words is None else UNDER_WORDS
        )
        title = found.titles[row] if found.share is None else f"{share_in_words(found.share)} is on the picture"
        own.set_title(plain(title, 80, 40), fontsize="medium")
        if found.words is not None:
            for box, word in zip(found.geometry.rectangles[found.shown], found.words[row, found.shown], strict=True):
                x, y = (box[:2] + box[2:]) / 2
                own.text(x, y, plain(visible(word), _WORD_LENGTH), ha="center", va="center", size=7, in_layout=False)
    figure.colorbar(image, ax=axes, label=plain(found.name, 80, 30), shrink=0.8 if len(chosen) <= columns else 0.5)
    return figure
