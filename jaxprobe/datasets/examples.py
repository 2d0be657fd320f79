"""Examples, and the reader that checks every row of a data file."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxprobe.core.errors import InputError
from jaxprobe.core.paths import as_path
from jaxprobe.datasets.drawn import Drawn
from jaxprobe.datasets.images import ImageFiles
from jaxprobe.datasets.rows import FIELDS, TEXT_FIELDS, read_rows
from jaxprobe.datasets.spans import Span, read_spans

_PROBLEMS_SHOWN = 5
_OPTIONAL = ("image", "versus", "spans", "group", "corrupt_image", "corrupt_prompt")
_IMAGE_NAME = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?)$", re.IGNORECASE)


@dataclass(frozen=True)
class Example:
    """One prompt of a study, with what is scored on it.

    Attributes:
        spans: The start character, end character and label of stretches of `response`.
        group: Examples of one group are not independent. Defaults to the image, or without one to the id.
        extra: The row's other columns.
        line: Where the row starts in its file; 0 if it has none.
    """

    id: str
    prompt: str
    image: Path | Drawn | None = None
    answer: str | None = None
    versus: str | None = None
    response: str | None = None
    spans: tuple[Span, ...] = ()
    group: str = ""
    corrupt_image: Path | Drawn | None = None
    corrupt_prompt: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    line: int = field(default=0, compare=False)

    def __post_init__(self) -> None:
        for name in ("image", "corrupt_image"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, Path(getattr(self, name)))
        if any(isinstance(span, dict) for span in self.spans):  # as a file gives them
            object.__setattr__(self, "spans", read_spans(list(self.spans), self.response))
        object.__setattr__(self, "group", str((self.image or self.id) if self.group in ("", None) else self.group))


def read_examples(
    path: str | os.PathLike[str],
    *,
    need_answer: bool = True,
    need_corrupt: bool = False,
    limit: int | None = None,
    check_image: Callable[[Path], object] | None = None,
) -> list[Example]:
    """The examples of a JSON Lines or CSV file, or one error that names the first few faulty lines.

    Args:
        need_answer: Each row must have an `answer` or a `response`.
        need_corrupt: Each row must have a `corrupt_image` or a `corrupt_prompt`.
        limit: Return only the first so many. Later rows are checked too, but their images are not opened.
        check_image: Raises `InputError` for an unusable image. Called once for each distinct file.
    """
    if limit is not None and limit < 1:
        raise InputError(f"The limit is {limit}. Give 1 or more.")
    path = as_path(path)
    images = ImageFiles(path.absolute().parent, check_image)
    examples: list[Example] = []
    lines_by_id: dict[str, int] = {}
    problems: dict[str, list[int]] = {}
    for count, (line, row) in enumerate(read_rows(path), start=1):
        try:
            if isinstance(row, InputError):
                raise row
            _check_names(row)
            example = _example(row, line, f"row-{count}", images)
            _check_needs(example, need_answer, need_corrupt)
            if lines_by_id.setdefault(example.id, line) != line:
                raise InputError(f"the id {example.id!r} is also on line {lines_by_id[example.id]}; make ids unique")
            if limit is None or count <= limit:
                examples.append(_with_images_checked(example, row, images))
        except InputError as error:
            problems.setdefault(str(error).rstrip("."), []).append(line)
    if problems:
        raise InputError(_listed(path, problems))
    if not examples:
        raise InputError(f"{path} has no examples. Add rows below its header.")
    return examples


def _example(row: dict[str, Any], line: int, default_id: str, images: ImageFiles) -> Example:
    text = {name: _text(row, name) for name in TEXT_FIELDS}
    if text["prompt"] is None:
        raise InputError("there is no `prompt`; fill it in or delete the row")
    return Example(
        id=text["id"] or default_id,
        prompt=text["prompt"],
        image=images.find(text["image"]),
        answer=text["answer"],
        versus=text["versus"],
        response=text["response"],
        spans=read_spans(row.get("spans"), text["response"]),
        group=text["group"] or "",
        corrupt_image=images.find(text["corrupt_image"]),
        corrupt_prompt=text["corrupt_prompt"],
        extra={name: value for name, value in row.items() if name not in FIELDS},
        line=line,
    )


def _text(row: dict[str, Any], name: str) -> str | None:
    value = row.get(name)
    if value is None:
        return None
    if not isinstance(value, str):
        raise InputError(f"`{name}` is a {'list' if isinstance(value, list) else 'JSON object'}; give one text")
    if re.search("[\ud800-\udfff]", value):
        raise InputError(f"`{name}` holds half of a Unicode character; retype it")
    return value if value.strip() else None


def _check_names(row: dict[str, Any]) -> None:
    """A misnamed optional column would pass for an extra one, and silently change the study."""
    absent = [name for name in _OPTIONAL if name not in row]
    for name, value in row.items():
        if name in FIELDS:
            continue
        meant = difflib.get_close_matches(name.casefold(), absent, n=1, cutoff=0.82)
        if "image" in absent and isinstance(value, str) and _IMAGE_NAME.search(value):
            meant = ["image"]
        if meant:
            raise InputError(f"`{name}` looks like `{meant[0]}`; rename it, or add an empty `{meant[0]}` beside it")


def _check_needs(example: Example, need_answer: bool, need_corrupt: bool) -> None:
    if example.answer is None and example.versus is not None:
        raise InputError("there is a `versus` but no `answer`; add the answer")
    if need_answer and example.answer is None and example.response is None:
        raise InputError("there is no `answer` or `response`; add one")
    if example.answer is not None and example.answer == example.versus:
        raise InputError(f"`answer` and `versus` are both {example.answer!r}; change one")
    if example.corrupt_image is not None and example.image is None:
        raise InputError("there is a `corrupt_image` but no `image`; add the clean image")
    if need_corrupt and example.corrupt_image is None and example.corrupt_prompt is None:
        raise InputError("there is no `corrupt_image` or `corrupt_prompt`; add one")


def _with_images_checked(example: Example, row: dict[str, Any], images: ImageFiles) -> Example:
    picture = images.identify(example.image) if isinstance(example.image, Path) else None
    if isinstance(example.corrupt_image, Path):
        images.identify(example.corrupt_image)
    return replace(example, group=_text(row, "group") or picture or example.id)


def _listed(path: Path, problems: dict[str, list[int]]) -> str:
    parts = []
    for problem, lines in list(problems.items())[:_PROBLEMS_SHOWN]:
        more = f" and {len(lines) - 3} more" if len(lines) > 3 else ""
        parts.append(f"Line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:3]))}{more}: {problem}.")
    if unlisted := sum(map(len, list(problems.values())[_PROBLEMS_SHOWN:])):
        parts.append(f"{unlisted} more row(s) have problems.")
    return f"Cannot use {path}. {' '.join(parts)}"
