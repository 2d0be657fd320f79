"""From a question and pictures to a prompt."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from PIL import Image

from jaxprobe.errors import InputError
from jaxprobe.nn.config import DecoderConfig
from jaxprobe.nn.inputs import Inputs
from jaxprobe.prompts.chat import Chat, Conversation, Message, Rendered, as_messages, check_text
from jaxprobe.prompts.geometry import ImageLayout, Preprocessing
from jaxprobe.prompts.images import ImageLike, image_digest
from jaxprobe.prompts.joining import space_between
from jaxprobe.prompts.packing import pack
from jaxprobe.prompts.prompt import Notes, PlacedImage, Prompt, overlapping, whole_words
from jaxprobe.prompts.tokenising import TYPED, TextEncoder, Token
from jaxprobe.util.notes import note
from jaxprobe.util.text import short_repr

_LONGEST_TOKEN = 128  # characters; lets a hopeless text be refused before it is tokenized
_KEPT_LAYOUTS = 4  # questions about a picture, or about it and its corrupt twin, tend to come together

_LARGE_PICTURE = 4096  # tokens

MOST_ANSWERS = 1024
_MOST_PACKED = 16_384  # tokens of a prompt and all its answers, if the context is shorter
# What people paste from other tools, which want the chat format typed out.
_FRAME = re.compile(r"<image(?:_placeholder)?>|\b(?:USER|ASSISTANT):|\[/?INST\]|^(?:User|Human):|\nAssistant:\s*$")

Span = tuple[str, str] | tuple[int, int, str]  # (phrase, label) or (start, end, label)


class Processor:
    """Turns text and pictures into a `Prompt`, under the checkpoint's chat template. `jp.load` returns one.

    Attributes:
        tokenizer: The checkpoint's tokenizer, from transformers.
        fingerprint: A digest of the files and options that decide what the model sees.
    """

    def __init__(
        self,
        config: DecoderConfig,
        chat: Chat,
        lay_out: Callable[[Image.Image, bool], ImageLayout] | None,  # of a picture, and whether it is one of several
        options: Preprocessing,
        fingerprint: str,
    ) -> None:
        self._config, self._chat, self._lay_out = config, chat, lay_out
        self._encoder = TextEncoder(chat)
        self._layouts: dict[tuple[str, bool], ImageLayout] = {}  # the most recent last
        self.tokenizer = chat.tokenizer
        self.options = options
        self.fingerprint = fingerprint

    def __call__(
        self,
        question: Conversation,
        image: ImageLike | Sequence[ImageLike] | None = None,
        *,
        answers: Sequence[str] = (),
        response: str | None = None,
        spans: Sequence[Span] = (),
        extra: Mapping[str, Any] | None = None,
        end_turn: bool = False,
        special_tokens: bool = False,
    ) -> Prompt:
        """Makes a prompt, with candidate answers or one response to score.

        Text stays text: `<image>` or any other special token in a question or answer is tokenised as its characters,
        with a warning. Ordinary added tokens, such as a fine-tune's `[SEG]`, are tokens.

        Args:
            question: A string, or a list of messages with `role` and `content`. A last message from the assistant is
                continued.
            image: A path, a PIL image or an array, or a list of them. They precede a string question, or fill the
                messages' image parts.
            answers: Up to 1,024 candidate replies. Each is tokenised as the assistant's reply, or as the continuation
                of a begun one, and is teacher-forced. They share one pass and cannot see each other.
            response: One whole reply to score, in place of `answers`.
            spans: Labelled stretches of the response, for `jp.contrast`. Each is `(words, label)`, or
                `(start, end, label)` in characters.
            extra: Anything of your own. It comes back as `prompt.extra`.
            end_turn: Also score the token that ends the turn. Without it, "1" is always likelier than "10".
            special_tokens: Read the special tokens that you type as tokens. The image token still stays text.

        Returns:
            The prompt.

        Example:
            ```python
            prompt = processor("Is the circle on the left or the right?", "photo.jpg", answers=["Left", "Right"])
            print(model.apply(params, prompt).logprobs)
            ```
        """
        replies = _replies(answers, response, spans)
        messages = as_messages(question, _as_list(image))
        pictures = [part for message in messages for part in message.parts if not isinstance(part, str)]
        digests = [image_digest(picture) for picture in pictures]
        layouts = [self._layout(*own, len(pictures) > 1) for own in zip(pictures, digests, strict=True)]
        rendered = self._chat.render(messages, [layout.text for layout in layouts])
        if not rendered.written and not pictures:
            raise InputError("The prompt is empty. Give a question.")
        characters = len(rendered.text) + max(map(len, replies), default=0)
        self._check_length(characters // _LONGEST_TOKEN, "at least ")

        encode = partial(self._encoder.encode, special_tokens=special_tokens)
        ending = self._end_of_turn(rendered) if end_turn else ""
        wholes = [_continued(rendered, reply) for reply in replies]
        tokens = encode(rendered.text, rendered.written)
        whole_tokens = [encode(text + ending, (*rendered.written, (start, len(text)))) for text, start in wholes]
        tokens = _shared_beginning(rendered, tokens, whole_tokens)
        continuations = [(text, own[len(tokens) :]) for (text, _), own in zip(wholes, whole_tokens, strict=True)]
        self._check_length(len(tokens) + max((len(own) for _, own in continuations), default=0))
        self._check_packed(len(tokens) + sum(len(own) - 1 for _, own in continuations))
        if self._chat.template is not None:
            _note_frame(rendered, special_tokens)
        ids, reply_ids = [token.id for token in tokens], [[token.id for token in own] for _, own in continuations]
        image_positions = self._image_positions(ids, layouts)
        self._check_ids(np.delete(ids, image_positions), reply_ids)
        _note_beginnings(replies, reply_ids)
        _note_large(layouts, self.options)
        shape = self._config.position_axes, self._config.two_way, _begun_tokens(messages[-1], rendered, tokens)
        packed = pack(ids, reply_ids, response is not None, image_positions, layouts, *shape)

        text, written, labels = rendered.text, rendered.written, {}
        if response is not None:
            text, own = continuations[0]
            begins = len(text) - len(response)
            tokens, written = tokens + own, (*written, (max(begins, len(rendered.text)), len(text)))
            labels = _labels(response, spans, _offsets(own) - begins)
        ends = np.cumsum([len(layout.geometry.rectangles) for layout in layouts], dtype=int)
        images = tuple(map(PlacedImage, pictures, layouts, digests, np.split(image_positions, ends[:-1])))
        notes = Notes(
            self._chat,
            text,
            _offsets(tokens),
            written,
            images,
            tuple(replies),
            labels,
            extra or {},
            response is not None,
        )
        return Prompt(Inputs(*packed, pixels=tuple(layout.pixels for layout in layouts)), (notes,))

    def _layout(self, picture: Image.Image, digest: str, among_several: bool) -> ImageLayout:
        if self._lay_out is None:
            raise InputError("This model reads only text. Leave out the image, or load a vision-language model.")
        key = digest, among_several
        layout = self._layouts.get(key) or self._lay_out(picture, among_several)
        others = [item for item in self._layouts.items() if item[0] != key]
        self._layouts = dict([*others[1 - _KEPT_LAYOUTS :], (key, layout)])
        return layout

    def _end_of_turn(self, rendered: Rendered) -> str:
        """What the template writes after a reply, up to the token at which generation stops."""
        stops = self.tokenizer.convert_ids_to_tokens(list(self._chat.stop_ids))
        if ends := [rendered.reply_end.index(own) + len(own) for own in stops if own and own in rendered.reply_end]:
            return rendered.reply_end[: min(ends)]
        if not self.tokenizer.eos_token:
            raise InputError("This tokenizer has no token that ends a turn. End each answer with a full stop instead.")
        return self.tokenizer.eos_token

    def _image_positions(self, ids: list[int], layouts: list[ImageLayout]) -> Int[np.ndarray, " feature"]:
        if not layouts:
            return np.zeros(0, int)
        positions = np.flatnonzero(np.equal(ids, self.tokenizer.convert_tokens_to_ids(self._chat.image_token)))
        expected = sum(len(layout.geometry.rectangles) for layout in layouts)
        if len(positions) != expected:
            raise InputError(
                f"The tokenizer gave {len(positions)} {self._chat.image_token} tokens for {expected} image features. "
                "Use the tokenizer files that were published with this checkpoint."
            )
        return positions

    def _check_length(self, count: int, qualifier: str = "") -> None:
        if count > self._config.context:
            raise InputError(
                f"The prompt has {qualifier}{count:,} tokens, past the model's context length of "
                f"{self._config.context:,}. Shorten it, or lower max-image-tokens."
            )

    def _check_packed(self, count: int) -> None:
        if count > max(self._config.context, _MOST_PACKED):
            raise InputError(f"The prompt and all its answers have {count:,} tokens. Score fewer answers at a time.")

    def _check_ids(self, prompt: Int[np.ndarray, " token"], replies: list[list[int]]) -> None:
        vocabulary = self._config.vocabulary
        if prompt.max(initial=0) >= vocabulary + self._config.extra_embeddings or any(
            max(reply) >= vocabulary for reply in replies
        ):
            raise InputError(
                f"The tokenizer gave an id past the model's {vocabulary} rows: they do not belong together."
            )
        if len(set(map(tuple, replies))) < len(replies):
            raise InputError("Two answers have the same tokens. Give different answers.")

    def __repr__(self) -> str:
        return short_repr(self, "text only" if self._lay_out is None else "text and pictures", **vars(self.options))


def _as_list(image: ImageLike | Sequence[ImageLike] | None) -> list[ImageLike]:
    if image is None:
        return []
    return list(image) if isinstance(image, Sequence) and not isinstance(image, str) else [image]


def _replies(answers: Sequence[str], response: str | None, spans: Sequence[Span]) -> list[str]:
    if isinstance(answers, str):
        raise InputError(f"`answers` is a list: answers=[{answers!r}].")
    if len(answers) > MOST_ANSWERS:
        raise InputError(
            f"There are {len(answers):,} answers, and one prompt takes {MOST_ANSWERS:,}. Score them in parts."
        )
    if response is not None and len(answers):
        raise InputError("Give candidate answers or one response, not both.")
    if spans and response is None:
        raise InputError("Spans label a response. Give one.")
    replies = list(answers) if response is None else [response]
    if not all(isinstance(reply, str) and reply.strip() for reply in replies):
        raise InputError("An answer or response must be text, and not empty.")
    return [check_text(reply) for reply in replies]


def _continued(rendered: Rendered, reply: str) -> tuple[str, int]:
    """The text with a reply, and where the reply begins in it."""
    lead = space_between(rendered.text, reply) if rendered.reply_lead is None else rendered.reply_lead
    begun = rendered.text + lead
    return begun + (reply.removeprefix(" ") if begun.endswith(" ") else reply), len(begun)


def _shared_beginning(rendered: Rendered, prompt: list[Token], wholes: list[list[Token]]) -> list[Token]:
    """The prompt's tokens, without those at its end that merge with an answer, as "(" and "B" may into "(B"."""
    kept = len(prompt)
    for whole in wholes:
        pairs = enumerate(zip(prompt, whole, strict=False))
        kept = min(kept, len(whole) - 1, next((index for index, (a, b) in pairs if a.id != b.id), kept))
    if kept == len(prompt):
        return prompt
    if not kept or rendered.reply_lead is not None:
        raise InputError("An answer merges with the prompt's last token. Remove the whitespace at the answer's start.")
    note(
        f"The end of the prompt, {rendered.text[prompt[kept].start :]!r}, forms one token with an answer. "
        "It is therefore scored with each answer, and `last` is the token before it.",
        "merged ending",
    )
    return prompt[:kept]


def _begun_tokens(last: Message, rendered: Rendered, tokens: list[Token]) -> int:
    """How many of the prompt's tokens are the beginning of the reply."""
    texts = sum(isinstance(part, str) and bool(part.strip()) for part in last.parts) * (last.role == "assistant")
    return sum(token.end > rendered.written[-texts][0] for token in tokens) if texts else 0


def _note_large(layouts: list[ImageLayout], options: Preprocessing) -> None:
    for geometry in (layout.geometry for layout in layouts if options.max_image_tokens is None):
        if len(geometry.rectangles) > _LARGE_PICTURE:
            note(
                f"A picture of {geometry.size[0]}x{geometry.size[1]} becomes {len(geometry.rectangles):,} tokens, "
                "which takes much time and memory. Limit them with max_image_tokens (--max-image-tokens).",
                "large picture",
            )


def _note_frame(rendered: Rendered, special_tokens: bool) -> None:
    for start, end in rendered.written:
        if (found := _FRAME.search(rendered.text[start:end])) and not special_tokens:
            note(
                f"The text holds {found[0].strip()!r}, which the model reads as part of the message. "
                "The chat format and the picture's place are added for you, so give only the question.",
                TYPED,
            )


def _note_beginnings(replies: list[str], ids: list[list[int]]) -> None:
    ordered = sorted(zip(ids, replies, strict=True))  # an answer is followed by one that it begins, if there is any
    for (short, name), (long, other) in pairwise(ordered):
        if long[: len(short)] == short:
            return note(
                f"The answer {name[:40]!r} begins the answer {other[:40]!r}, so it always scores higher. "
                "End each as the model would, or score the end of the turn too, with end_turn=True (--end-turn).",
                "answer begins another",
            )
    return None


def _offsets(tokens: list[Token]) -> Int[np.ndarray, "token 2"]:
    return np.array([(token.start, token.end) for token in tokens])


def _labels(
    response: str, spans: Sequence[Span], offsets: Int[np.ndarray, "step 2"]
) -> dict[str, Bool[np.ndarray, " step"]]:
    labels: dict[str, np.ndarray] = {}
    for span in spans:
        if not isinstance(span, tuple | list) or len(span) not in (2, 3):
            raise InputError(f"A span is (text, label) or (start, end, label), not {span!r}.")
        if len(span) == 2:
            found = [match.span() for match in whole_words(span[0]).finditer(response)]
            if len(found) != 1:
                raise InputError(f"{span[0]!r} occurs {len(found)} times in the response. Give (start, end, label).")
            start, end = found[0]
        else:
            start, end = span[:2]
        chosen = overlapping(offsets, (start, end))
        if not 0 <= start < end <= len(response) or not chosen.any():
            raise InputError(f"The span {span} covers no token of the {len(response)}-character response.")
        labels[span[-1]] = labels.get(span[-1], False) | chosen
    return labels
