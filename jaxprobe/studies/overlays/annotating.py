"""SketchVLM: a model, local or hosted, draws on a picture as it answers. Nothing is trained."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from xml.sax.saxutils import escape

from jaxprobe.errors import InputError
from jaxprobe.hosted import HostedModel
from jaxprobe.prompts.chat import Conversation, check_text
from jaxprobe.prompts.images import ImageLike, image_digest
from jaxprobe.studies.overlays.frames import Frame, FrameName, Origin, with_ruler
from jaxprobe.studies.overlays.grammar import MAX_REPLY, NO_STROKE, parse, without_asides
from jaxprobe.studies.overlays.overlay import Overlay, write_own
from jaxprobe.studies.overlays.strokes import Stroke
from jaxprobe.util.files import File, read_text
from jaxprobe.util.text import briefer, counted

if TYPE_CHECKING:  # a hosted model needs no JAX
    from jaxprobe.model.model import Model, Params
    from jaxprobe.prompts.processor import Processor

Backend = HostedModel | tuple["Model", "Params", "Processor"]
Ask = Callable[[str, Sequence[Stroke]], str]  # the reply to a request, with these new strokes in the picture

_FORMAT = "jaxprobe transcript 1"
_MAX_BYTES = 20_000_000

_STROKES = """\
Show your reasoning by drawing on the picture. {coordinates}

Write each stroke like this, numbering them s1, s2 and so on in the order in which they are drawn:
<s1><points>'x3y4','x7y4'</points><t_values>0,1</t_values><id>what_it_marks</id></s1>

- The t values say when the pen passes each point: one for each, rising from 0 to 1.
- One point makes a dot and two make a line. More make a smooth curve through them.
- For a sharp corner, write its point twice. A box is its four corners and then the first again. A circle is eight \
points around it and then the first again. An arrow is a line, and a second stroke of three points for its head.
- A label is one point with a text, whose size is in cells and whose colour is a name or #rrggbb:
<s2><points>'x5y8'</points><t_values>0</t_values><text size="1.5" color="red">'word'</text><id>label</id></s2>
- Draw only what supports your answer, exactly where it is in the picture."""

_ALL_AT_ONCE = """\
Reply with all of your strokes and then a short answer, in this form:
<answer><strokes>STROKES</strokes><final_answer>ANSWER</final_answer></answer>"""
_ONE_STROKE = """\
Reply with the next stroke alone, as s{number}, and no answer. If the drawing is complete, reply with the word done."""
_ANSWER_ONLY = "The drawing is complete. Reply with a short answer alone, as <final_answer>ANSWER</final_answer>."


@dataclass(frozen=True)
class Exchange:
    """One question of a transcript.

    Attributes:
        prompt: The question.
        reply: The model's reply. After a stepwise question, it is the strokes and the answer put together.
        turns: All that the model wrote, turn by turn.
    """

    prompt: str
    reply: str
    turns: tuple[str, ...]

    def __repr__(self) -> str:
        turns = counted(len(self.turns), "turn")
        return f"Exchange(prompt={briefer(self.prompt)}, reply={briefer(self.reply)}, {turns})"


@dataclass(frozen=True)
class Transcript:
    """A conversation about one picture, which a later question can continue.

    Attributes:
        picture: A digest of the picture's pixels.
        frame: The frame that the strokes count in.
        origin: The corner from which they count.
        exchanges: Each question so far, with its `prompt`, its `reply` and the model's raw `turns`.
    """

    picture: str
    frame: str
    origin: str
    exchanges: tuple[Exchange, ...] = ()

    def __repr__(self) -> str:
        return f"Transcript({counted(len(self.exchanges), 'exchange')}, frame={self.frame!r}, origin={self.origin!r})"

    def save(self, path: File) -> Path:
        """Writes the transcript as JSON. An existing file is replaced only if jaxprobe wrote it.

        Args:
            path: The file, which `annotate` takes as `follow`.

        Returns:
            The file's path.
        """
        return write_own(path, json.dumps({"format": _FORMAT} | asdict(self), indent=1).encode() + b"\n")

    @classmethod
    def load(cls, path: File) -> Self:
        text = read_text(path, _MAX_BYTES)
        try:
            saved = json.loads(text)
            exchanges = tuple(Exchange(own["prompt"], own["reply"], tuple(own["turns"])) for own in saved["exchanges"])
            settings = [saved[name] for name in ("picture", "frame", "origin")]
            texts = [*settings, *(text for own in exchanges for text in (own.prompt, own.reply, *own.turns))]
            if saved["format"] != _FORMAT:
                raise ValueError(f"its format is {saved['format']!r}, not {_FORMAT!r}")
            if not all(isinstance(text, str) for text in texts):
                raise ValueError("one of its values is not text")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path} is not a transcript: {cause}. Give the JSON that `annotate` wrote.") from None
        return cls(settings[0], settings[1], settings[2], exchanges)


@dataclass(frozen=True)
class Annotation:
    """What a model drew as it answered.

    Attributes:
        overlay: The answer and the strokes, those of earlier questions included.
        transcript: The conversation so far.
        new_strokes: How many strokes the last question added.
    """

    overlay: Overlay
    transcript: Transcript
    new_strokes: int

    def __repr__(self) -> str:
        exchanges = counted(len(self.transcript.exchanges), "exchange")
        return f"Annotation({self.overlay!r}, {exchanges}, new_strokes={self.new_strokes})"

    def _repr_png_(self) -> bytes:
        return self.overlay._repr_png_()

    def record(self) -> dict[str, Any]:
        turns = list(self.transcript.exchanges[-1].turns)
        return self.overlay.record() | {"new_strokes": self.new_strokes, "turns": turns}


def annotate(
    model: Backend,
    image: ImageLike,
    prompt: str,
    *,
    frame: FrameName | None = None,
    origin: Origin | None = None,
    stepwise: bool = False,
    follow: Transcript | File | None = None,
    max_new_tokens: int = 2048,
    max_strokes: int = 40,
) -> Annotation:
    """Asks a model to draw on a picture as it answers a question, which is the method of SketchVLM.

    Args:
        model: A `jp.HostedModel`, or the model, parameters and processor that `jp.load` returns. Only a strong model
            writes usable strokes.
        image: A path, a PIL image or an array.
        prompt: The question.
        frame: `unit`, the default, counts from 0 to 1000. `ruler` counts cells, and shows the model their numbers.
        origin: The corner from which they count. By default it is the top left for `unit` and the bottom left for
            `ruler`.
        stepwise: Whether to ask for one stroke a turn, with the earlier ones in the picture, and then for the answer.
        follow: A transcript about the same picture, or its file, to continue. It decides the frame and the origin.
        max_new_tokens: The longest reply of each turn.
        max_strokes: The most strokes of a stepwise drawing.

    Returns:
        The `overlay`, and the `transcript` that a later question can follow.

    Example:
        ```python
        drawn = jp.overlays.annotate((model, params, processor), "photo.jpg", "Where is the cat?", max_new_tokens=2)
        drawn.overlay.save("drawn.svg")
        ```
    """
    earlier, transcript = begin(image, prompt, frame, origin, follow)
    coordinates = Frame.of(earlier.image.size, transcript.frame, transcript.origin)
    turns: list[str] = []
    warnings: list[str] = []

    def ask(request: str, drawn: Sequence[Stroke]) -> str:
        shown = replace(earlier, strokes=(*earlier.strokes, *drawn))
        text, truncated = _chat(model, _messages(transcript, coordinates, shown, request), max_new_tokens)
        turns.append(text[:MAX_REPLY])
        if truncated or len(text) > MAX_REPLY:
            warnings.append(f"Turn {len(turns)} was cut short: the limit is {max_new_tokens} new tokens.")
        return turns[-1]

    if stepwise:
        reply = _step_by_step(ask, prompt, coordinates, earlier.strokes, max_strokes, warnings)
    else:
        reply = ask(all_at_once(prompt), ())
    parsed = parse(reply, coordinates)
    overlay = replace(
        earlier,
        strokes=(*earlier.strokes, *parsed.strokes),
        prompt=prompt,
        answer=parsed.answer,
        warnings=(*warnings, *parsed.warnings),
    )
    exchanges = (*transcript.exchanges, Exchange(prompt, reply, tuple(turns)))
    return Annotation(overlay, replace(transcript, exchanges=exchanges), len(parsed.strokes))


def begin(
    image: ImageLike, prompt: str, frame: str | None, origin: str | None, follow: Transcript | File | None
) -> tuple[Overlay, Transcript]:
    """What has been drawn and said so far. It needs no model, so a command can check its input first."""
    if not check_text(prompt).strip():
        raise InputError("The prompt is empty. Give a question.")
    blank = Overlay.on(image)
    digest, size = image_digest(blank.image), blank.image.size
    if follow is None:
        chosen = Frame.of(size, frame or "unit", origin)
        return blank, Transcript(digest, chosen.name, chosen.origin)
    transcript = follow if isinstance(follow, Transcript) else Transcript.load(follow)
    kept = Frame.of(size, transcript.frame, transcript.origin)
    if transcript.picture != digest:
        raise InputError("The transcript is about another picture. Give the one that it was made with.")
    if Frame.of(size, frame or kept.name, origin or kept.origin) != kept:
        raise InputError(f"The transcript counts in the {kept.name} frame from the {kept.origin}. Leave those out.")
    strokes = tuple(stroke for exchange in transcript.exchanges for stroke in parse(exchange.reply, kept).strokes)
    return replace(blank, strokes=strokes), transcript


def _step_by_step(
    ask: Ask, question: str, frame: Frame, earlier: Sequence[Stroke], max_strokes: int, warnings: list[str]
) -> str:
    """The strokes and the answer, as the one reply that would have held them."""
    drawn: list[Stroke] = []
    sources: list[str] = []
    while len(drawn) < max_strokes:
        parsed = parse(ask(next_step(question, sources, is_last=False), drawn), frame)
        turn = f"Turn {len(drawn) + 1}"
        if not parsed.strokes:
            warnings += [f"{turn}: {warning}" for warning in parsed.warnings if warning != NO_STROKE]
            break
        # A model may restate the drawing before it adds to it.
        old = {(stroke.points, stroke.text) for stroke in (*earlier, *drawn)}
        new = [index for index, stroke in enumerate(parsed.strokes) if (stroke.points, stroke.text) not in old]
        if not new:
            warnings.append(f"{turn} only repeated a stroke, which ended the drawing.")
            break
        if len(new) > 1:
            warnings.append(f"{turn} had {len(new)} new strokes. Only the first is kept.")
        drawn.append(parsed.strokes[new[0]])
        sources.append(parsed.sources[new[0]])
    else:
        warnings.append(f"The drawing was stopped at {max_strokes} strokes.")
    last = ask(next_step(question, sources, is_last=True), drawn)
    answer, prose = parse(last, frame).answer, without_asides(last)
    if not answer and not re.search(r"</?(s\d|strokes|answer|final_answer)", prose, re.IGNORECASE):
        answer = prose  # asked for nothing else, it may use no tags
    answer = escape(answer or "")
    return "\n".join(["<answer><strokes>", *sources, f"</strokes><final_answer>{answer}</final_answer></answer>"])


def _messages(transcript: Transcript, frame: Frame, shown: Overlay, request: str) -> Conversation:
    """Only the last message has the picture, with all strokes so far: some models take no more than one."""
    picture = shown.flattened() if shown.strokes else shown.image
    if frame.name == "ruler":
        picture = with_ruler(picture, frame)
    lead = f"{how_to_draw(frame)}\n\n"
    messages: list[dict[str, Any]] = []
    for exchange in transcript.exchanges:
        messages.append({"role": "user", "content": lead + all_at_once(exchange.prompt)})
        messages.append({"role": "assistant", "content": exchange.reply.strip() or "(no reply)"})
        lead = "The picture keeps your earlier strokes. Write only new ones.\n\n"
    return [*messages, {"role": "user", "content": [{"type": "image", "image": picture}, lead + request]}]


def _chat(backend: Backend, messages: Conversation, max_new_tokens: int) -> tuple[str, bool]:
    """The reply, and whether the limit cut it short."""
    if isinstance(backend, HostedModel):
        hosted = backend.chat(messages, max_new_tokens=max_new_tokens)
        return hosted.text, hosted.truncated
    if not (isinstance(backend, tuple) and len(backend) == 3):
        raise InputError("The model is a HostedModel, or the (model, params, processor) that jp.load returns.")
    from jaxprobe.model.generate import generate  # a hosted model needs no JAX

    model, params, processor = backend
    prompt = processor(messages)
    room = max(1, model.config.context - len(prompt.all.positions))
    local = generate(model, params, prompt, max_new_tokens=min(max_new_tokens, room))
    return local.text, local.truncated


def how_to_draw(frame: Frame) -> str:
    if frame.name == "ruler":
        coordinates = f"The numbers along its left and lower edges count cells: {frame}."
    else:
        coordinates = f"Whatever its shape, {frame}. A cell is a fiftieth of its longer side."
    return _STROKES.format(coordinates=coordinates)


def all_at_once(question: str) -> str:
    return f"Question: {question}\n\n{_ALL_AT_ONCE}"


def next_step(question: str, drawn: Sequence[str], is_last: bool) -> str:
    """`drawn` is the XML of this question's strokes so far, which the picture shows as well."""
    so_far = "\n".join(["You have drawn these strokes, which the picture shows:", *drawn, "\n"]) if drawn else ""
    return f"Question: {question}\n\n{so_far}{_ANSWER_ONLY if is_last else _ONE_STROKE.format(number=len(drawn) + 1)}"
