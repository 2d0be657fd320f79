"""An overlay read from the model itself: where its grounding heads look as it names each thing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxprobe.engine.prefix import PrefixCache, encode
from jaxprobe.errors import InputError
from jaxprobe.grounding.heads import HeadSource, grounding_heads
from jaxprobe.grounding.heatmaps import Box, Point, from_rows
from jaxprobe.interventions.captures import Capture
from jaxprobe.model.generate import Generation, generate
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.images import ImageLike
from jaxprobe.prompts.processor import Processor
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.studies.overlays import noun_phrases
from jaxprobe.studies.overlays.overlay import Overlay
from jaxprobe.studies.overlays.strokes import Stroke
from jaxprobe.sweeps.artifacts import head_names
from jaxprobe.util.text import briefer, counted

MAX_THINGS = 8  # more cannot be read on one picture
_COLOURS = ("#e6194b", "#1f6fff", "#00a843", "#e06c00", "#a020f0", "#00b5c9", "#f032e6", "#9a6324")

NamedIn = Literal["answer", "prompt"]


class Region(NamedTuple):
    """Where the grounding heads look as the model names one thing.

    Attributes:
        number: Its place in the order of mention, from 1.
        label: The words that name the thing.
        named_in: Whether those words are the answer's or the prompt's.
        box: The left, top, right and bottom, in pixels. It is no finer than the image tokens.
        point: The x and y at which the heads look most.
    """

    number: int
    label: str
    named_in: NamedIn
    box: Box
    point: Point

    def __repr__(self) -> str:
        box, point = (", ".join(f"{value:g}" for value in values) for values in (self.box, self.point))
        label = briefer(self.label)
        return f"Region({self.number}, {label}, named_in={self.named_in!r}, box=({box}), point=({point}))"


@dataclass(frozen=True)
class Explanation:
    """A drawing that is read from a model's attention.

    Attributes:
        overlay: The model's answer, with a labelled box for each region and a link from each to the next.
        regions: One for each thing that is marked, in the order of mention.
        heads: The layer and the number of each head whose attention was read.
    """

    overlay: Overlay
    regions: tuple[Region, ...]
    heads: tuple[tuple[int, int], ...]

    def __repr__(self) -> str:
        return (
            f"Explanation({self.overlay!r}, {counted(len(self.regions), 'region')}, {counted(len(self.heads), 'head')})"
        )

    def _repr_png_(self) -> bytes:
        return self.overlay._repr_png_()

    def record(self) -> dict[str, Any]:
        heads = head_names(self.heads)
        return self.overlay.record() | {"regions": [region._asdict() for region in self.regions], "heads": heads}


def explain(
    model: Model,
    params: Params,
    processor: Processor,
    image: ImageLike,
    prompt: str,
    *,
    heads: HeadSource = None,
    things: Sequence[str] = (),
    max_new_tokens: int = 64,
    allow_other_model: bool = False,
    cache: PrefixCache | None = None,
) -> Explanation:
    """Answers a question greedily, and boxes where the grounding heads attend from the last token of each thing's name.

    Args:
        model: The model.
        params: Its parameters.
        processor: Its processor.
        image: A path, a PIL image or an array.
        prompt: The question.
        heads: A list, a saved head set or a grounding run. By default, the set that comes with the package.
        things: The words to mark. By default, a rule for English finds those of the answer or, failing that, of the
            prompt. At most eight are marked.
        max_new_tokens: The longest answer.
        allow_other_model: Whether to accept heads that were found for other weights.
        cache: A cache to share with other calls about the same picture.

    Returns:
        The `overlay` to save, and its `regions`.

    Example:
        ```python
        seen = jp.overlays.explain(
            model, params, processor, "photo.jpg", "Where is the cat?", heads=[(1, 0)], things=["cat"], max_new_tokens=2
        )
        print([(region.label, region.box) for region in seen.regions])
        ```
    """
    check_things(things)
    blank, chosen = Overlay.on(image), grounding_heads(model, heads, allow_other_model)
    asked = encode(model, params, processor(prompt, blank.image), cache)
    (layers, layer_of), (own, head_of) = (np.unique(axis, return_inverse=True) for axis in np.transpose(chosen.heads))
    capture = Capture(pattern=asked.text, layers=layers, heads=own)
    reply = generate(model, params, asked, capture=capture, max_new_tokens=max_new_tokens)
    rows = np.asarray(reply.seen.pattern)[layer_of, head_of]  # [head, the prompt's text and then the reply, key]

    named = _named(asked, prompt, reply, things)
    found = {label.lower() for label, _, _ in named}
    warnings = []
    if reply.truncated:
        warnings.append(f"The answer is cut at {max_new_tokens} tokens.")
    for thing in things:
        if thing.strip().lower() not in found:
            warnings.append(f"Neither the answer nor the prompt has {thing!r}.")
    if len(named) > MAX_THINGS:
        warnings.append(f"Only the first {MAX_THINGS} of {len(named)} things are marked.")
    if chosen.query_token == "last":
        warnings.append("These heads were chosen on a prompt's last token, not on a name's.")
    regions: list[Region] = []
    for label, named_in, row in named[:MAX_THINGS]:
        grounding = from_rows(asked, rows[:, row])
        if grounding.box is None or grounding.point is None:
            warnings.append(f"The heads single out no place for {label!r}.")
        else:
            regions.append(Region(len(regions) + 1, label, named_in, grounding.box, grounding.point))
    if not named:
        warnings.append("No thing is named, so nothing is marked. Give the words to mark with --thing.")
    overlay = replace(blank, strokes=_draw(regions), answer=reply.text, prompt=prompt, warnings=tuple(warnings))
    return Explanation(overlay, tuple(regions), chosen.heads)


def check_things(things: Sequence[str]) -> None:
    if isinstance(things, str) or not all(thing.strip() for thing in things):
        raise InputError("The things to mark are a list of words or phrases, none of them empty.")


def _named(asked: Prompt, question: str, reply: Generation, things: Sequence[str]) -> list[tuple[str, NamedIn, int]]:
    """Each thing's label, where it is named, and the captured row of its last token."""
    notes, text_positions = asked.notes, asked.text.positions
    fed = reply.ids[:-1]  # the last token is never fed back, so it attends to nothing
    prefixes = notes.chat.tokenizer.batch_decode([fed[:count] for count in range(len(fed) + 1)], True)[1:]
    ends = np.maximum.accumulate([len(prefix.lstrip()) for prefix in prefixes] or [0])

    def find(text: str) -> list[noun_phrases.Mention]:
        return noun_phrases.locate(text, things) if things else noun_phrases.mentions(text)

    in_answer: list[tuple[str, NamedIn, int]] = [
        (label, "answer", len(text_positions) + int(np.searchsorted(ends, end)))
        for label, end in find(reply.text)
        if end <= ends[-1]
    ]
    if in_answer and not things:
        return in_answer
    # A template that puts the question before the picture leaves its words unable to attend to it.
    start = notes.text.rfind(question.strip())
    seen = {label.lower() for label, _, _ in in_answer}
    starts = notes.offsets[text_positions, 0]
    in_prompt: list[tuple[str, NamedIn, int]] = [
        (label, "prompt", int(np.flatnonzero(starts < start + end)[-1]))
        for label, end in find(question.strip())
        if label.lower() not in seen and start >= 0 and starts[0] < start + end
    ]
    return in_prompt + in_answer


def _draw(regions: Sequence[Region]) -> tuple[Stroke, ...]:
    strokes = []
    for before, region, colour in zip([None, *regions], regions, _COLOURS, strict=False):
        if before is not None and before.point != region.point:
            name = f"{before.number} to {region.number}"
            strokes.append(Stroke("link", (before.point, region.point), name, color=colour))
        corners = region.box[:2], region.box[2:]
        strokes.append(Stroke("box", corners, region.label, f"{region.number} {region.label}", colour))
    return tuple(strokes)
