"""Strokes in order over a picture, and saving them without losing any file of the user's."""

import base64
import contextlib
import io
import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from xml.etree import ElementTree

import resvg_py
from PIL import ExifTags, Image, PngImagePlugin

from jaxprobe.errors import InputError, unknown
from jaxprobe.prompts.images import ImageLike, load_image
from jaxprobe.studies.overlays import svg
from jaxprobe.studies.overlays.frames import Frame, FrameName, Origin, font_file
from jaxprobe.studies.overlays.grammar import parse
from jaxprobe.studies.overlays.strokes import Stroke, one_line
from jaxprobe.util.files import File, as_path, read_text, write_whole
from jaxprobe.util.text import briefer, counted

SUFFIXES = (".svg", ".png", ".html")
_MAX_SVG = 500_000_000  # bytes, nearly all of them the picture's
_PNG = b"\x89PNG"
# How each kind of file that we write begins: SVG and viewer, PNG, transcript.
_SIGNATURE = re.compile(rb'data-jaxprobe="|Software\0jaxprobe overlay|"format": "jaxprobe transcript')
_HEAD = 300  # bytes
_IN_NOTEBOOK = 1024  # pixels along the longer side, since a notebook stores every picture that it shows


@dataclass(frozen=True)
class Overlay:
    """Strokes in order over a picture, which they never change. `Overlay.on` makes one from a picture's file.

    Attributes:
        image: The upright picture, without the strokes.
        strokes: The marks, in the order in which they are drawn.
        answer: The answer that the drawing supports, if there is one.
        prompt: The question that it answers, if that is known.
        warnings: A sentence for each thing that was repaired, left out or cut short.

    Example:
        ```python
        box = jp.overlays.Stroke("box", ((20, 30), (140, 120)), text="cat 0.93")
        jp.overlays.Overlay.on("photo.jpg", [box], prompt="Where is the cat?", answer="Left").save("detected.svg")
        assert jp.overlays.Overlay.load("detected.svg").strokes == (box,)
        ```
    """

    image: Image.Image = field(repr=False)
    strokes: tuple[Stroke, ...] = ()
    answer: str | None = None
    prompt: str | None = None
    warnings: tuple[str, ...] = ()
    original: bytes | None = field(default=None, repr=False)  # the picture's file, if it can be embedded as it is

    def __repr__(self) -> str:
        parts = [f"{self.image.width}x{self.image.height} pixels", counted(len(self.strokes), "stroke")]
        about = {"prompt": self.prompt, "answer": self.answer}
        parts += [f"{name}={briefer(text)}" for name, text in about.items() if text is not None]
        if self.warnings:
            parts.append(counted(len(self.warnings), "warning"))
        return f"Overlay({', '.join(parts)})"

    def _repr_png_(self) -> bytes:
        picture = self.flattened()
        picture.thumbnail((_IN_NOTEBOOK, _IN_NOTEBOOK), Image.Resampling.LANCZOS)
        return png_bytes(picture)

    @classmethod
    def on(cls, image: ImageLike, strokes: Iterable[Stroke] = (), **others: Any) -> Self:
        """Makes an overlay on a picture.

        Args:
            image: A path, a PIL image or an array.
            strokes: The marks, in order.
            **others: The `prompt`, the `answer` and the `warnings`.

        Returns:
            The overlay.
        """
        picture = load_image(image)
        original = _embeddable(as_path(image)) if isinstance(image, str | os.PathLike) else None
        return cls(picture, tuple(strokes), original=original, **others)

    @classmethod
    def load(cls, path: File) -> Self:
        """Reads an overlay back, with any edits that were made in the viewer.

        Args:
            path: An SVG file of up to 500 MB that `save`, a command or the viewer wrote.

        Returns:
            The overlay, without its warnings.
        """
        text = read_text(path, _MAX_SVG)
        if svg.SIGNATURE not in text or "<!DOCTYPE" in text:
            raise InputError(f"{path} is not a jaxprobe overlay. Give an SVG that a command or the viewer saved.")
        try:
            root = ElementTree.fromstring(text.strip())
            strokes = tuple(map(svg.read_stroke, root.iterfind(".//{*}g[@class='stroke']")))
            (embedded,) = root.iterfind("{*}image")
            original = base64.b64decode(embedded.get("href", "").partition(";base64,")[2])
            picture = load_image(Image.open(io.BytesIO(original), formats=("PNG", "JPEG")))
        except (ElementTree.ParseError, ValueError, OSError, Image.DecompressionBombError) as error:
            raise InputError(f"The overlay {path} is damaged ({error}). Save it again.") from error
        answer, prompt = (root.findtext(f"{{*}}desc[@class='{name}']") for name in ("answer", "prompt"))
        return cls(picture, strokes, answer, prompt, original=original)

    def svg(self, editable: bool = False) -> str:
        """Writes the overlay as SVG, with the picture on one line and each stroke on its own.

        Args:
            editable: Whether to give every stroke a text element, as the viewer needs.

        Returns:
            The SVG's text. Equal overlays give equal text.
        """
        data = self.original or png_bytes(self.image)
        uri = f"data:image/{'png' if data.startswith(_PNG) else 'jpeg'};base64,{base64.b64encode(data).decode()}"
        about = [("prompt", self.prompt), ("answer", self.answer)]
        lines = [(name, "\n".join(map(one_line, text.splitlines()))) for name, text in about if text is not None]
        return svg.document(self.image.size, self.strokes, uri, lines, editable)

    def flattened(self) -> Image.Image:
        """Draws the strokes into pixels, with resvg.

        Returns:
            A copy of the picture with the strokes on it.
        """
        layer = resvg_py.svg_to_bytes(
            svg_string=svg.document(self.image.size, self.strokes),
            font_files=[font_file("DejaVuSans-Bold")],
            skip_system_fonts=all(stroke.text.isascii() for stroke in self.strokes),
        )
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            ink = Image.open(io.BytesIO(layer)).convert("RGBA")
        return Image.alpha_composite(self.image.convert("RGBA"), ink).convert("RGB")

    def encoded(self, suffix: str) -> bytes:
        if suffix.lower() not in SUFFIXES:
            raise unknown("kind of file", suffix, SUFFIXES)
        if suffix.lower() == ".png":
            return png_bytes(self.flattened(), signed=True)
        text = self.svg() if suffix.lower() == ".svg" else svg.viewer(self.svg(editable=True), self.warnings)
        return text.encode(errors="replace")

    def save(self, path: File) -> Path:
        """Writes the overlay to a file. An existing file is replaced only if jaxprobe wrote it.

        Args:
            path: A name that ends in `.svg`, in `.png`, or in `.html` for the viewer.

        Returns:
            The file's path.
        """
        return write_own(path, self.encoded(Path(path).suffix))

    def record(self) -> dict[str, Any]:
        strokes = [stroke.record() for stroke in self.strokes]
        return {"strokes": strokes, "answer": self.answer, "warnings": list(self.warnings)}


def render(reply: str, image: ImageLike, frame: FrameName = "unit", origin: Origin | None = None) -> Overlay:
    """Reads the strokes and the answer in a model's reply, and lays them over a picture. It needs no model and no JAX.

    Args:
        reply: Up to 200,000 characters, in the stroke grammar of the SketchVLM paper or that of its plugin.
        image: A path, a PIL image or an array.
        frame: `unit` counts from 0 to 1000 on both axes, and `ruler` counts the cells of `add_ruler`.
        origin: The corner from which they count. By default it is the top left for `unit` and the bottom left for
            `ruler`.

    Returns:
        The overlay. A stroke that cannot be read is left out, with a sentence in its `warnings`.

    Example:
        ```python
        reply = '<s1 type="RECT">x100y200 x450y800</s1><final_answer>Left</final_answer>'
        overlay = jp.overlays.render(reply, "photo.jpg")
        assert overlay.strokes[0].kind == "box" and overlay.answer == "Left"
        ```
    """
    blank = Overlay.on(image)
    parsed = parse(reply, Frame.of(blank.image.size, frame, origin))
    return Overlay(blank.image, tuple(parsed.strokes), parsed.answer, None, tuple(parsed.warnings), blank.original)


def _embeddable(path: Path) -> bytes | None:
    """The file's bytes, unless a viewer might show them differently or they say where the photo was taken."""
    with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
        exif = image.getexif()
        is_plain = image.format in ("PNG", "JPEG") and image.mode in ("RGB", "L") and not image.has_transparency_data
        is_plain = is_plain and exif.get(ExifTags.Base.Orientation, 1) == 1 and ExifTags.Base.GPSInfo not in exif
        return path.read_bytes() if is_plain and not getattr(image, "is_animated", False) else None


def png_bytes(image: Image.Image, signed: bool = False) -> bytes:
    """A `signed` file says that jaxprobe wrote it, and so may be replaced later."""
    info, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    if signed:
        info.add_text("Software", "jaxprobe overlay")
    image.save(buffer, "PNG", pnginfo=info, icc_profile=None)
    return buffer.getvalue()


def check_apart(path: Path, inputs: Iterable[Path | None]) -> None:
    """Refuses a path to write to that is one of the inputs."""
    for given in inputs:
        with contextlib.suppress(OSError):
            if given is not None and path.samefile(as_path(given)):
                raise InputError(f"{path} is an input, and would be lost. Choose another name.")


def check_replaceable(path: Path) -> None:
    """Refuses a path that cannot be written, or that holds anything but a file that jaxprobe wrote."""
    try:
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"Cannot write {path}: {nearest} is not a writable folder. Choose another place.")
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                head = file.read(_HEAD)
            if _SIGNATURE.search(head):
                return
    except OSError as error:
        raise _unwritable(path, error) from error
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and jaxprobe did not write it. Choose another name, or remove it.")


def write_own(file: File, data: bytes) -> Path:
    """Writes all or nothing, and replaces only a file that jaxprobe wrote."""
    path = as_path(file)
    check_replaceable(path)
    try:
        return write_whole(path, data)
    except OSError as error:
        raise _unwritable(path, error) from error


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {path}: {error.strerror}. Choose another place.")
