"""Chat formatting that keeps track of which characters the user wrote."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from jaxprobe.core.errors import InputError
from jaxprobe.prompts.messages import Message

Range = tuple[int, int]

# The template sees a numbered stand-in for each text, so nothing in a text can be taken for markup.
_STAND_IN = "\ue000{}\ue001"
_REPLY = _STAND_IN.format("reply")


@dataclass(frozen=True)
class Rendered:
    text: str
    written: tuple[Range, ...]  # the characters that came from the messages
    reply_lead: str | None  # what the template puts between the prompt and a reply; None if a text is continued


@dataclass(frozen=True)
class Chat:
    tokenizer: Any  # from transformers
    template: str | None  # None for a base model, whose text is taken as it is
    stop_ids: tuple[int, ...]
    image_token: str | None = None  # the token whose places the image features take
    image_marker: str | None = None  # what the template writes for an image, if not the image token
    system_prompt: str | None = None
    takes_parts: bool = False  # whether the template reads a list of parts or one string a message
    plain_system: bool = False  # whether it reads the system message as one string all the same
    adds_start: bool = False  # whether the tokenizer's start tokens precede a text that lacks them

    @property
    def marker(self) -> str:
        return self.image_marker or self.image_token or ""

    def render(self, messages: Sequence[Message], image_texts: Sequence[str]) -> Rendered:
        if self.system_prompt and messages[0].role != "system":
            messages = [Message("system", (self.system_prompt,)), *messages]
        texts: list[str] = []
        turns = [self._turn(message, texts) for message in messages]
        continued = messages[-1].role == "assistant"
        skeleton = self._apply(turns[:-1] if continued else turns, add_generation_prompt=True)
        lead = None
        if self.template is not None:
            lead = self._reply_lead(turns[:-1] if continued else turns, skeleton)
        if continued:
            content = turns[-1]["content"]
            begun = content if isinstance(content, str) else "".join(part.get("text", self.marker) for part in content)
            skeleton, lead = skeleton + (lead or "") + begun, None
        return self._fill(skeleton, texts, image_texts, lead)

    def _turn(self, message: Message, texts: list[str]) -> dict[str, Any]:
        parts = []
        for part in message.parts:
            if not isinstance(part, str):
                parts.append({"type": "image"})
            elif core := part.strip():
                # Outer whitespace stays in view, for templates that trim it.
                parts.append({"type": "text", "text": part.replace(core, _STAND_IN.format(len(texts)), 1)})
                texts.append(core)
            else:
                parts.append({"type": "text", "text": part})
        joined = "".join(part.get("text", self.marker + "\n") for part in parts)
        as_parts = self.takes_parts and self.template and not (self.plain_system and message.role == "system")
        return {"role": message.role, "content": parts if as_parts else joined}

    def _apply(self, turns: list[dict[str, Any]], add_generation_prompt: bool) -> str:
        if self.template is None:
            if len(turns) != 1:
                raise InputError("This checkpoint has no chat template. Pass one text, or give a template.")
            return str(turns[0]["content"])
        try:
            return self.tokenizer.apply_chat_template(
                turns,
                chat_template=self.template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                enable_thinking=False,  # or Qwen3's first token would open a thought, not the answer
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"The chat template refuses these messages: {error}") from error

    def _reply_lead(self, turns: list[dict[str, Any]], prompt: str) -> str | None:
        content = [{"type": "text", "text": _REPLY}] if self.takes_parts else _REPLY
        answered = self._apply([*turns, {"role": "assistant", "content": content}], add_generation_prompt=False)
        # Only what follows the last text is compared: Mistral's templates drop the system prompt from an answered turn.
        opened, before = (text.rpartition(_STAND_IN[-1])[2] for text in (prompt, answered.partition(_REPLY)[0]))
        return before.removeprefix(opened) if _REPLY in answered and before.startswith(opened) else None

    def _fill(self, skeleton: str, texts: list[str], image_texts: Sequence[str], lead: str | None) -> Rendered:
        markers = skeleton.count(self.marker) if self.marker else 0
        if markers != len(image_texts):
            raise InputError(
                f"The chat template wrote {markers} image markers ({self.marker}) for {len(image_texts)} images. "
                "Put images in user messages, and use a template that places them."
            )
        for index, text in enumerate(texts):
            if _STAND_IN.format(index) not in skeleton:
                raise InputError(f"The chat template leaves out {text[:40]!r}. Put it in a user message.")
        images = iter(image_texts)
        stand_in = _STAND_IN.format(r"\d+")
        text, written = "", []
        for piece in re.split(f"({stand_in}|{re.escape(self.marker) or '(?!)'})", skeleton):
            if re.fullmatch(stand_in, piece):
                piece = texts[int(piece[1:-1])]
                written.append((len(text), len(text) + len(piece)))
            elif piece and piece == self.marker:
                piece = next(images)
            text += piece
        return Rendered(text, tuple(written), lead)
