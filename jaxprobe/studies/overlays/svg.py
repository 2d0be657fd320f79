"""Strokes as SVG, one to a line, and back; and the HTML viewer around that SVG.

The `data-` attributes hold what the shapes were drawn from.
"""

import base64
import functools
import math
import re
from collections import deque
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, cast
from xml.etree.ElementTree import Element

import numpy as np
from jaxtyping import Float
from jinja2 import Environment, PackageLoader
from PIL import ImageColor, ImageFont

from jaxprobe.studies.overlays.frames import font_file
from jaxprobe.studies.overlays.strokes import Kind, Stroke, find_corners, fit_curve
from jaxprobe.util.files import digest

NAMESPACE = "http://www.w3.org/2000/svg"
SIGNATURE = 'data-jaxprobe="overlay 1"'
_INK = "#00a843"
# As shares of a text's size. viewer.js fits an edited text by the first two as well.
_TEXT_PADDING = 0.4  # for the halo, and for letters that overhang
_TEXT_HEIGHT = 1.4  # with accents, descenders and the halo
_UNKNOWN_LETTER = 1.3  # wide enough for a Chinese character or an emoji
_CAPTIONS_AVOIDED = 16
_STYLE = (
    'fill="none" stroke-linecap="round" stroke-linejoin="miter" font-family="DejaVu Sans, Verdana, sans-serif" '
    'font-weight="bold" text-anchor="middle" text-rendering="geometricPrecision"'
)

Captions = deque[tuple[float, float, float]]  # the x, y and half the width of the latest ones


def document(
    size: tuple[int, int],
    strokes: Sequence[Stroke],
    image: str | None = None,
    about: Iterable[tuple[str, str]] = (),
    editable: bool = False,
) -> str:
    """`image` is a data URI. An editable drawing has an empty text for each stroke without one."""
    width, height = size
    lines = [f'<svg xmlns="{NAMESPACE}" {SIGNATURE} width="{width}" height="{height}" viewBox="0 0 {width} {height}">']
    if image is not None:
        lines.append(_tag("image", width=width, height=height, href=image))
    lines += [_tag("desc", escape(text), class_=name) for name, text in about]
    captions: Captions = deque(maxlen=_CAPTIONS_AVOIDED)
    groups = [_group(stroke, size, editable, captions) for stroke in strokes]
    lines += [f'<g class="strokes" {_STYLE}>', *groups, "</g>"]
    return "\n".join([*lines, "</svg>", ""])


def viewer(svg: str, warnings: Sequence[str]) -> str:
    """The self-contained page that steps through an editable drawing and edits it."""
    loader = PackageLoader(__package__)
    templates = Environment(loader=loader, autoescape=True, keep_trailing_newline=True)
    script = loader.get_source(templates, "viewer.js")[0]
    allowed = base64.b64encode(bytes.fromhex(digest(script))).decode()  # no other script may run
    return templates.get_template("viewer.html").render(svg=svg, warnings=warnings, script=script, digest=allowed)


def read_stroke(group: Element) -> Stroke:
    """A stroke as `document` wrote it, and as the viewer may have moved and relabelled it."""

    def numbers(name: str) -> list[float]:
        return [float(part) for part in re.split("[ ,]", group.get(f"data-{name}", "")) if part]

    flat, radii = numbers("points"), numbers("radii")
    stroke = Stroke(
        cast(Kind, group.get("data-kind", "")),  # a Stroke checks it
        tuple(zip(flat[::2], flat[1::2], strict=True)),
        id=group.get("data-id", ""),
        text=group.findtext(f"{{{NAMESPACE}}}text", ""),
        color=group.get("data-color"),
        width=next(iter(numbers("width")), None),
        size=next(iter(numbers("size")), None),
        radii=(radii[0], radii[-1]) if radii else None,
        t_values=tuple(numbers("t")),
    )
    shift = re.fullmatch(r"translate\(([^ ,]+)[ ,]+([^ ,]+)\)", group.get("transform", "translate(0 0)"))
    if shift is None:
        raise ValueError("a stroke has a transform other than translate(x y)")
    return stroke.moved(float(shift[1]), float(shift[2]))


def _group(stroke: Stroke, size: tuple[int, int], editable: bool, captions: Captions) -> str:
    parts = _tag("title", escape(stroke.id)) if stroke.id else ""
    parts += _shape(stroke, stroke.width or max(2, max(size) / 180), stroke.color or _INK)
    parts += _text(stroke, size, editable, captions) if stroke.text or editable else ""
    data = {
        "kind": stroke.kind,
        "id": stroke.id,
        "points": _pairs(stroke.points),
        "radii": stroke.radii and _pairs([stroke.radii]),
        "t": " ".join(map(repr, stroke.t_values)),
        "color": stroke.color,
        "width": stroke.width,
        "size": stroke.size,
    }
    return _tag("g", parts, class_="stroke", **{f"data_{name}": value for name, value in data.items() if value})


def _shape(stroke: Stroke, width: float, colour: str) -> str:
    points, pen = np.array(stroke.points), {"stroke": colour, "stroke_width": width}
    x, y = points.min(0)
    if stroke.kind == "label":
        return ""
    if stroke.radii is not None:
        return _tag("ellipse", cx=x, cy=y, rx=stroke.radii[0], ry=stroke.radii[1], **pen)
    if len(set(stroke.points)) == 1:
        return _tag("circle", cx=x, cy=y, r=1.4 * width, fill=colour)
    if stroke.kind == "box" and np.ptp(points, axis=0).all():
        return _tag("rect", x=x, y=y, width=np.ptp(points[:, 0]), height=np.ptp(points[:, 1]), **pen)
    vertices, _ = find_corners(stroke.points)
    closing = " Z" if stroke.points[0] == stroke.points[-1] else ""
    if stroke.kind in ("arrow", "link"):
        shaft, head = _arrow(vertices, width)
        dashes = f"{_number(width)} {_number(2 * width)}" if stroke.kind == "link" else None
        line = _tag("path", d=_polyline(shaft), stroke_dasharray=dashes, **pen)
        return line + _tag("path", d=f"{_polyline(head)} Z", fill=colour)
    if stroke.kind == "curve":
        segments = fit_curve(stroke.points, stroke.t_values)
        path = f"M {_pairs(vertices[:1])}" + "".join(f" C {_pairs(segment[1:])}" for segment in segments)
        return _tag("path", d=path + closing, **pen)
    return _tag("path", d=_polyline(vertices) + closing, **pen)


def _arrow(
    vertices: Float[np.ndarray, "vertex 2"], width: float
) -> tuple[Float[np.ndarray, "vertex 2"], Float[np.ndarray, "3 2"]]:
    """The shaft, which stops short so that the tip stays sharp, and the head."""
    tip, back = vertices[-1], vertices[-2] - vertices[-1]
    back *= min(1, 4.5 * width / np.linalg.norm(back))
    across = 0.45 * back[::-1] * (1, -1)
    return np.array([*vertices[:-1], tip + back]), np.array([tip, tip + back + across, tip + back - across])


def _text(stroke: Stroke, size: tuple[int, int], editable: bool, captions: Captions) -> str:
    """A label is centred on its point, and a caption sits on its shape. Both shrink or shift to stay in the picture."""
    is_label, length = stroke.kind == "label", sum(map(_letter_width, stroke.text)) + _TEXT_PADDING
    wanted_height = stroke.size or max(11, max(size) / (28 if is_label else 40))
    wanted_x, wanted_y = stroke.points[0]
    if not is_label:
        outline = stroke.outline()
        wanted_x, wanted_y = (outline[:, 0].min() + outline[:, 0].max()) / 2, outline[:, 1].min() - 0.8 * wanted_height
    largest = math.floor(100 * min(size[0] / length, size[1] / _TEXT_HEIGHT)) / 100  # never rounded up when written
    height = min(wanted_height, largest)
    half, half_height = height * length / 2, height * _TEXT_HEIGHT / 2
    x, y = max(min(wanted_x, size[0] - half), half), max(min(wanted_y, size[1] - half_height), half_height)
    if stroke.text and not is_label:
        for other_x, other_y, other_half in sorted(captions, key=lambda caption: caption[1]):
            if abs(x - other_x) < half + other_half and abs(y - other_y) < height:
                y = wanted_y = min(other_y + 1.2 * height, size[1] - half_height)
        captions.append((x, y, half))
    colour = stroke.color or "black"
    halo = {"stroke": "black" if _is_pale(colour) else "white", "stroke_width": height / 5, "stroke_linejoin": "round"}
    place = {"x": x, "y": y + 0.35 * height, "font_size": height}
    wanted = " ".join(map(_number, (wanted_x, wanted_y, wanted_height))) if editable else None
    return _tag("text", escape(stroke.text), **place, fill=colour, **halo, paint_order="stroke", data_wanted=wanted)


@functools.cache
def _letter_width(letter: str) -> float:
    """As a share of the text's size. Another font will draw a letter that ours lacks, so its width is a guess."""
    font = _font()
    is_missing = font.getbbox(letter) == font.getbbox("\uffff")
    return _UNKNOWN_LETTER if is_missing else font.getlength(letter) / font.size


@functools.cache
def _font() -> ImageFont.FreeTypeFont:
    """At the size of the font's own grid and with the basic layout, so that every machine measures the same."""
    return ImageFont.truetype(font_file("DejaVuSans-Bold"), 2048, layout_engine=ImageFont.Layout.BASIC)


def _is_pale(colour: str) -> bool:
    channels = map(int, re.findall(r"\d+", colour)) if colour.startswith("rgb") else ImageColor.getrgb(colour)
    return sum(weight * value for weight, value in zip((0.3, 0.59, 0.11), channels, strict=False)) > 150


def _tag(name: str, content: str | None = None, /, **attributes: Any) -> str:
    """`content` is markup; the attributes are escaped here."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value) if isinstance(value, str) else _number(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return f"<{name}{written}/>" if content is None else f"<{name}{written}>{content}</{name}>"


def _polyline(points: Float[np.ndarray, "point 2"]) -> str:
    return "M " + " L ".join(_pairs([point]) for point in points)


def _pairs(points: Iterable[Any]) -> str:
    return " ".join(f"{_number(x)},{_number(y)}" for x, y in points)


def _number(value: float) -> str:
    return f"{round(value, 2) + 0.0:.2f}".rstrip("0").rstrip(".")
