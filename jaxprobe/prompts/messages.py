"""Questions and conversations, in one form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from jaxprobe.core.errors import InputError, unknown
from jaxprobe.prompts.images import ImageLike, load_image

ROLES = ("system", "user", "assistant")

Conversation = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | Image.Image, ...]


def as_messages(conversation: Conversation, images: Sequence[ImageLike]) -> list[Message]:
    """A question follows its images. In messages, an image part without a picture takes the next of `images`."""
    if isinstance(conversation, str):
        conversation = [{"role": "user", "content": [*({"type": "image"} for _ in images), conversation]}]
    if not isinstance(conversation, Sequence) or not conversation:
        raise InputError("A prompt is a question, or a non-empty list of messages with `role` and `content`.")
    unplaced = list(images)
    messages = [_message(message, unplaced) for message in conversation]
    if unplaced:
        raise InputError(f"{len(unplaced)} of the images have no place. Add {{'type': 'image'}} parts to the messages.")
    return messages


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text {text[:40]!r} is not valid Unicode. Pass it as UTF-8.") from error
    return text


def _message(message: Any, unplaced: list[ImageLike]) -> Message:
    if not isinstance(message, Mapping) or not {"role", "content"} <= set(message):
        raise InputError(f"A message has a `role` and `content`: {message!r}. For several questions, see jp.batch.")
    if message["role"] not in ROLES:
        raise unknown("role", message["role"], ROLES)
    content = message["content"]
    parts = content if isinstance(content, list | tuple) else [content]
    return Message(message["role"], tuple(_part(part, unplaced) for part in parts))


def _part(part: Any, unplaced: list[ImageLike]) -> str | Image.Image:
    if isinstance(part, str):
        return check_text(part)
    if not isinstance(part, Mapping):
        return load_image(part)
    if part.get("type") == "text" and isinstance(part.get("text"), str):
        return check_text(part["text"])
    if part.get("type") != "image":
        raise InputError(f"A message part is {{'type': 'text', 'text': ...}} or {{'type': 'image', ...}}: {part!r}.")
    own = [part[key] for key in ("image", "path", "url") if key in part]
    if not own and not unplaced:
        raise InputError("The messages place more images than were given. Pass each in its part or in `image`.")
    return load_image(own[0] if own else unplaced.pop(0))
