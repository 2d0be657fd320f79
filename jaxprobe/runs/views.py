"""What the model saw for one example, kept so that the report needs neither the model nor the data."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import xarray as xr
from jaxtyping import Float
from PIL import Image

from jaxprobe.errors import InputError
from jaxprobe.runs import formats
from jaxprobe.util.display import image_bytes, shrunk
from jaxprobe.util.storage import Storage

MAX_PICTURE_SIDE = 768
MAX_OVERLAY_SIDE = 256
MEAN_ATTENTION = "attention of the last token, mean of all heads"
_THUMBNAILS = "views/thumbnails.json"


@dataclass(frozen=True)
class View:
    """One example as the model got it.

    Attributes:
        tokens: The decoded pieces of the prompt, in order.
        images: The user's pictures; stored at a bounded size.
        processed: The tiles exactly as the model got them; stored losslessly.
        overlays: Maps by title, of any resolution, that span the first picture; NaN where uncovered.
            Titles that start with "attention" are non-negative, and the others are signed.
        illustrates: Whether the images only illustrate the label, and are no prompt's.
        arrays: Each image token's place, as fractions of its picture, and any result of `inspect_heads`. The first
            release stored neither.
    """

    label: str
    tokens: list[str] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    images: list[Image.Image] = field(default_factory=list)
    processed: list[Image.Image] = field(default_factory=list)
    overlays: dict[str, Float[np.ndarray, "height width"]] = field(default_factory=dict)
    illustrates: bool = False
    arrays: xr.Dataset = field(default_factory=xr.Dataset)


@dataclass(frozen=True)
class Thumbnails:
    jpegs: list[str] = field(default_factory=list)  # in base64
    examples: dict[str, int | None] = field(default_factory=dict)  # an index into `jpegs`, if its picture was kept


def write_views(storage: Storage, views: Sequence[View]) -> None:
    for index, view in enumerate(views):
        for number, image in enumerate(view.images):
            storage.write(f"views/{index}-image-{number}.png", image_bytes(shrunk(image, MAX_PICTURE_SIDE)))
        for number, tile in enumerate(view.processed):
            storage.write(f"views/{index}-processed-{number}.png", image_bytes(tile))
        maps = {
            str(number): ((f"y{number}", f"x{number}"), shrink(np.asarray(values, np.float32), MAX_OVERLAY_SIDE))
            for number, values in enumerate(view.overlays.values())
        }
        storage.write(f"views/{index}-overlays.safetensors", formats.encode(view.arrays.assign(maps)))
        text = {"label": view.label, "tokens": view.tokens, "answers": view.answers, "overlays": list(view.overlays)}
        counts = {"images": len(view.images), "processed": len(view.processed), "illustrates": view.illustrates}
        storage.write(f"views/{index}.json", formats.to_json(text | counts).encode())


def read_views(storage: Storage, count: int) -> list[View]:
    with _blaming_damage(storage):
        return [_read_view(storage, f"views/{index}") for index in range(count)]


def write_thumbnails(storage: Storage, thumbnails: Thumbnails) -> None:
    storage.write(_THUMBNAILS, formats.to_json(vars(thumbnails)).encode())


def read_thumbnails(storage: Storage) -> Thumbnails:
    with _blaming_damage(storage):
        return Thumbnails(**json.loads(storage.read(_THUMBNAILS) or b"{}"))


@contextmanager
def _blaming_damage(storage: Storage) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, SyntaxError) as error:
        raise InputError(
            f"Files in {storage.root / 'views'} are missing or damaged. Repeat the run's command to write them again."
        ) from error


def shrink(values: Float[np.ndarray, "height width"], side: int) -> Float[np.ndarray, "rows columns"]:
    """Sample a map down to at most `side` cells a side. Nothing is blended, so each value stays a measured one."""
    rows, columns = (((np.arange(min(n, side)) + 0.5) * n / min(n, side)).astype(int) for n in values.shape)
    return values[np.ix_(rows, columns)]


def _read_view(storage: Storage, stem: str) -> View:
    def images(kind: str, count: int) -> list[Image.Image]:
        files = (storage.read(f"{stem}-{kind}-{number}.png") or b"" for number in range(count))
        return [Image.open(io.BytesIO(data), formats=["PNG"]).copy() for data in files]

    entry = json.loads(storage.read(f"{stem}.json") or b"")
    maps = formats.decode(storage.read(f"{stem}-overlays.safetensors")) or xr.Dataset()
    return View(
        label=entry["label"],
        tokens=entry["tokens"],
        answers=entry["answers"],
        images=images("image", entry["images"]),
        processed=images("processed", entry["processed"]),
        overlays={title: maps[str(number)].values for number, title in enumerate(entry["overlays"])},
        illustrates=entry.get("illustrates", False),
        arrays=maps.drop_vars(map(str, range(len(entry["overlays"])))),
    )
