"""Fitting a picture to a tower's square input, and where that square lies in the picture."""

from collections.abc import Sequence

from PIL import Image

from jaxprobe.prompts.geometry import Box

FITS = ("crop", "pad", "stretch")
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
