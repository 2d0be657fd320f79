"""Pieces of HTML for a notebook's output. They have no script, and take their colours from the notebook's theme."""

import base64
import io
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from markupsafe import Markup
from PIL import Image

from jaxprobe.util.text import printable, visible

_SHORTEST_FOLD = 4
_PICTURE_SIDE = 320
# The classes keep MathJax from reading a user's dollar signs as formulas.
_DISPLAY = Markup('<div class="tex2jax_ignore mathjax_ignore" style="overflow-wrap: anywhere"><b>{}</b>{}</div>')
_TOKENS = Markup('<div style="display: flex; flex-wrap: wrap; gap: 3px 2px; margin: 6px 0">{}</div>')
_TOKEN = Markup(
    '<{0} title="position {1}" style="padding: 0 3px; border-radius: 3px; font-family: monospace; '
    'white-space: pre-wrap; {2}">{3}</{0}>'
)
_PLAIN, _CHOSEN = ("span", "background: #8882"), ("mark", "background: #ffd43b; color: #000")


def folded(pieces: Sequence[str], chosen: Collection[int] = ()) -> Iterator[tuple[str, int, int]]:
    """Each token's label, position and count. Only long runs, such as image tokens, count more than one."""
    position, chosen = 0, set(chosen)
    for (piece, _), run in itertools.groupby((piece, index in chosen) for index, piece in enumerate(pieces)):
        length, text = len(list(run)), printable(piece) if piece.strip() else visible(piece)
        if length >= _SHORTEST_FOLD:
            yield f"{text} × {length}", position, length
        else:
            yield from ((text, own, 1) for own in range(position, position + length))
        position += length


def as_text(pieces: Sequence[str]) -> str:
    """The tokens joined, with long runs counted."""
    runs = ((piece, len(list(run))) for piece, run in itertools.groupby(pieces))
    return "".join(piece * count if count < _SHORTEST_FOLD else f"[{piece} × {count}]" for piece, count in runs)


def display(title: str, *parts: Markup) -> str:
    return str(_DISPLAY.format(title, Markup().join(parts)))


def tokens_html(pieces: Sequence[str], chosen: Collection[int] = ()) -> Markup:
    def chip(text: str, position: int, count: int) -> Markup:
        tag, style = _CHOSEN if position in chosen else _PLAIN
        return _TOKEN.format(tag, position if count == 1 else f"{position} to {position + count - 1}", style, text)

    return _TOKENS.format(Markup().join(itertools.starmap(chip, folded(pieces, chosen))))


def table_html(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    def line(tag: str, cells: Sequence[object]) -> Markup:
        cell = Markup('<{0} style="text-align: left; padding-right: 1em">{1}</{0}>')
        return Markup("<tr>{}</tr>").format(Markup().join(cell.format(tag, printable(own)) for own in cells))

    body = Markup().join(line("td", row) for row in rows)
    table = Markup('<table style="margin: 6px 0"><thead>{}</thead><tbody>{}</tbody></table>')
    return table.format(line("th", header), body) if body else Markup()


def picture_html(picture: Image.Image) -> Markup:
    style = "max-width: 100%; margin-right: 6px; outline: 1px solid #8884"
    source = data_uri(shrunk(picture, _PICTURE_SIDE), "jpeg")
    return Markup('<img src="{}" alt="The picture" style="{}">').format(source, style)


def shrunk(picture: Image.Image, side: int) -> Image.Image:
    small = picture.convert("RGB")
    small.thumbnail((side, side))
    return small


def image_bytes(image: Image.Image, format: str = "png", quality: int = 80) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, quality=quality)
    return buffer.getvalue()


def data_uri(image: Image.Image, format: str = "png") -> str:
    return f"data:image/{format};base64,{base64.b64encode(image_bytes(image, format)).decode()}"
