"""Chat with a hosted model, or any OpenAI-compatible server, through the official SDK. It needs no JAX."""

import base64
import io
import json
import os
import random
import re
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from PIL import Image

from jaxprobe.devices import hosts
from jaxprobe.errors import InputError
from jaxprobe.prompts.chat import Conversation, Message, as_messages
from jaxprobe.prompts.images import ImageLike
from jaxprobe.util.files import File, as_path, cache_folder, digest, write_whole
from jaxprobe.util.text import short_repr

Item = TypeVar("Item")
Made = TypeVar("Made")

_NO_KEY = "unused"  # the SDK insists on one
_SHORTEST_SECRET = 8  # a shorter key is a placeholder, and blanking it would mangle ordinary words
_ERROR_SHOWN = 400
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")  # as OpenRouter, vLLM and DeepSeek say it
_LONGEST_WAIT = 120  # seconds
# Anthropic's limits are the tightest: 5 MB of base64 for a picture, and 8,000 pixels a side, or 2,000 among many.
_MOST_PICTURE_BYTES, _LONGEST_SIDE, _SHRUNK_SIDE = 5_000_000, 8000, 2000


class Provider(NamedTuple):
    base_url: str
    key_variable: str
    limit_field: str = "max_tokens"
    thinking_tokens: int = 0  # hidden reasoning counts against the reply's limit


PROVIDERS = {
    "openai": Provider("https://api.openai.com/v1", "OPENAI_API_KEY", "max_completion_tokens", 16384),
    "anthropic": Provider("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    "gemini": Provider("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "openrouter": Provider("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
}
_BARE_NAMES = {"gpt-5-nano": "openai", "claude-haiku-4-5": "anthropic", "gemini-2.5-flash-lite": "gemini"}


class _ErrorInReply(Exception):
    """A failure that came with status 200, as OpenRouter sends one that occurs while the model writes."""

    status_code = 502


class Reply(NamedTuple):
    """A hosted model's reply.

    Attributes:
        text: What it wrote, which is empty if a filter held it back.
        truncated: Whether the limit came before the reply's end.
        temperature: None if the model rejected the temperature, and sampled as it does by default.
        cached: Whether the reply was read from the disk.
    """

    text: str
    truncated: bool
    temperature: float | None
    cached: bool = False

    def __repr__(self) -> str:
        return short_repr(self, **self._asdict())


class ReplyCache:
    """A folder with one file for each reply, named by the digest of its request."""

    def __init__(self, folder: File | None) -> None:
        self._folder = cache_folder("replies") if folder is None else as_path(folder)

    def remember(self, request: Mapping[str, Any], ask: Callable[[], Reply]) -> Reply:
        file = self._folder / f"{digest(json.dumps(request, sort_keys=True))}.json"
        with suppress(OSError, ValueError, KeyError, TypeError):  # absent or damaged
            stored = json.loads(file.read_bytes())
            if isinstance(stored["text"], str):
                return Reply(stored["text"], stored["truncated"], stored["temperature"], cached=True)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()  # so that a reply that cannot be kept is not paid for
            reply = ask()
            kept = {"text": reply.text, "truncated": reply.truncated, "temperature": reply.temperature}
            write_whole(file, json.dumps(kept).encode())
        except OSError as error:
            raise InputError(
                f"Cannot keep replies in {self._folder}: {error.strerror}. Choose another folder with --reply-cache."
            ) from None
        return reply


class HostedModel:
    """A model behind an OpenAI-compatible chat API. Every reply is kept on disk, so asking again costs nothing.

    It connects at its first request, and needs the `hosted` extra. Your prompts and pictures go to the server, which
    may charge for them.

    Args:
        name: A provider and one of its models, as in `anthropic:claude-haiku-4-5`, or the name that `base_url` knows it
            by. The providers are `openai`, `anthropic`, `gemini` and `openrouter`. `gpt-5-nano`, `claude-haiku-4-5` and
            `gemini-2.5-flash-lite` need none.
        base_url: The server's address, as in `http://localhost:8000/v1`.
        api_key_env: The environment variable that holds the key. With `base_url`, no key is sent unless this names it.
        temperature: The sampling temperature. It is left out once the server rejects it.
        concurrency: The most requests in flight, whatever the number of threads.
        retries: How often to retry after 408, 409, 429, 5xx, an error inside a reply or a lost connection. The waits
            double from 2 seconds, so the default outlasts a minute's quota. A server's `Retry-After` is obeyed.
        cache: The folder of replies. By default it is `jaxprobe/replies` in the user's cache.

    Example:
        ```python
        served = jp.HostedModel("my-model", "http://localhost:8000/v1", concurrency=8)
        ```
    """

    def __init__(
        self,
        name: str,
        base_url: str | None = None,
        *,
        api_key_env: str | None = None,
        temperature: float = 0.0,
        concurrency: int = 4,
        retries: int = 6,
        cache: File | None = None,
    ) -> None:
        if base_url is None and not self.knows(name):
            raise InputError(
                f"{name!r} names no provider. Write it as in openai:{name}, with one of {', '.join(PROVIDERS)}, "
                "or give its server's address as --base-url."
            )
        if concurrency < 1 or retries < 0 or not 0 <= temperature <= 2:
            raise InputError("Give a concurrency of 1 or more, 0 or more retries, and a temperature from 0 to 2.")
        if hosts.several():
            raise InputError("Every host would pay for the same replies. Ask a hosted model from one machine.")
        prefix, _, rest = name.partition(":")
        is_prefixed = prefix in PROVIDERS and bool(rest)
        name, provider = (
            rest if is_prefixed else name,
            PROVIDERS.get(prefix if is_prefixed else _BARE_NAMES.get(name, ""), Provider("", "")),
        )
        self.name, self.temperature, self.concurrency = name, float(temperature), concurrency
        self.base_url = provider.base_url if base_url is None else _checked_url(base_url)
        self._key_variable = api_key_env or (provider.key_variable if base_url is None else None)
        self._key_is_named_by_user = api_key_env is not None
        self._limit_field, self._thinking_tokens = provider.limit_field, provider.thinking_tokens
        if name.startswith(("gpt-3", "gpt-4")):  # these do not reason, and refuse so high a limit
            self._thinking_tokens = 0
        self._retries, self._cache = retries, ReplyCache(cache)
        self._takes_temperature = True
        self._slots, self._lock = threading.BoundedSemaphore(concurrency), threading.Lock()
        self._client: Any = None

    @staticmethod
    def knows(name: str) -> bool:
        """Tells whether a name needs no `base_url`.

        Args:
            name: A model's name, such as `openai:gpt-5-nano`.

        Returns:
            Whether it names a provider.
        """
        prefix, _, rest = name.partition(":")
        return name in _BARE_NAMES or (prefix in PROVIDERS and bool(rest))

    def __repr__(self) -> str:
        return f"HostedModel({self.name!r}, {self.base_url!r})"

    @property
    def identity(self) -> dict[str, Any]:
        # What decides the replies, for a run's manifest. It holds no key.
        return {"model": self.name, "base_url": self.base_url, "temperature": self.temperature}

    def chat(
        self,
        conversation: Conversation,
        image: ImageLike | Sequence[ImageLike] | None = None,
        *,
        max_new_tokens: int = 1024,
        run: int | str = 0,
    ) -> Reply:
        """Asks the model, unless its reply to the same request is already on the disk.

        Args:
            conversation: A question, or messages as a local model's processor takes them.
            image: A picture or a list of them. They are sent upright and without metadata, as PNG. One that would
                be too large for the providers is scaled down to 2,000 pixels a side, and sent as JPEG.
            max_new_tokens: The longest reply.
            run: Requests that differ only in this are asked, and kept, apart.

        Returns:
            The reply's `text`, whether it is `truncated`, the `temperature` that was used (None if the server rejected
            it), and whether it was `cached`.
        """
        if max_new_tokens < 1:
            raise InputError(f"max-new-tokens is {max_new_tokens}. Give 1 or more.")
        images: list[Any] = []
        if image is not None:
            images = list(image) if isinstance(image, list | tuple) else [image]
        messages = [_as_sent(message) for message in as_messages(conversation, images)]
        request = self.identity | {"messages": messages, "limit": max_new_tokens, "run": run}
        # A reply is stored under the whole pictures, so it is found again however they had to be shrunk.
        return self._cache.remember(
            request, lambda: self._ask(list(map(_shrunk, messages)), max_new_tokens + self._thinking_tokens)
        )

    def map(self, function: Callable[[Item], Made], items: Iterable[Item]) -> Iterator[Made]:
        """Calls a function on each item from `concurrency` threads. After an error, no further item starts.

        Args:
            function: What to do with one item, such as `chat`.
            items: The items, such as questions.

        Returns:
            The function's results, in the items' order.
        """
        failed = threading.Event()
        errors: list[Exception] = []

        def guarded(item: Item) -> Made:
            if failed.is_set():
                raise errors[0]
            try:
                return function(item)
            except Exception as error:
                errors.append(error)
                failed.set()
                raise

        with ThreadPoolExecutor(self.concurrency) as pool:
            yield from pool.map(guarded, items)

    def _ask(self, messages: list[dict[str, Any]], limit: int) -> Reply:
        self._connected()
        import openai
        import tenacity

        retrying = tenacity.Retrying(
            sleep=time.sleep,
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=lambda state: _wait(state.outcome.exception(), state.attempt_number),  # type: ignore[union-attr]
            retry=tenacity.retry_if_exception(_may_pass),
            reraise=True,
        )
        while True:
            settings: dict[str, Any] = {self._limit_field: limit}
            if self._takes_temperature:
                settings["temperature"] = self.temperature
            try:
                with self._slots:
                    return retrying(self._attempt, messages, settings)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if "temperature" in settings and "temperature" in str(error).lower():
                    self._takes_temperature = False
                elif "max_tokens" in settings and "max_completion_tokens" in str(error):
                    self._limit_field = "max_completion_tokens"
                else:
                    raise self._failure(error) from None  # the cause may quote the key
            except (openai.OpenAIError, ValueError, _ErrorInReply) as error:
                raise self._failure(error) from None

    def _attempt(self, messages: list[dict[str, Any]], settings: dict[str, Any]) -> Reply:
        completion = self._client.chat.completions.create(model=self.name, messages=messages, **settings)
        temperature = settings.get("temperature")
        if error := getattr(completion, "error", None):
            raise _ErrorInReply(error)
        try:
            choice = completion.choices[0]
            if (error := getattr(choice, "error", None)) or choice.finish_reason in _BROKEN_OFF:
                raise _ErrorInReply(error or "the reply ended with an error")
            content = choice.message and choice.message.content  # none, if a filter held it back
            if content is None and choice.finish_reason is None:
                raise _ErrorInReply("the reply has no content")
            text = "".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""
            text = self._without_key(text.encode(errors="replace").decode())
            return Reply(text.strip(), choice.finish_reason == "length", temperature)
        except (AttributeError, IndexError, KeyError, TypeError):
            raise ValueError(f"its answer is not a chat completion: {completion}") from None

    def _connected(self) -> Any:
        """Made at the first request, so that cached replies need neither the SDK nor a key."""
        with self._lock:
            if self._client is None:
                try:
                    import openai
                    import tenacity  # noqa: F401
                except ImportError:
                    raise InputError(
                        "Hosted models need openai and tenacity: pip install 'jaxprobe[hosted]'."
                    ) from None
                withheld: dict[str, Any] = {}
                if urlsplit(self.base_url).hostname != "api.openai.com":
                    # The SDK takes these from the environment, and they are no other server's business.
                    custom = re.findall(r"^([^:\n]+):", os.environ.get("OPENAI_CUSTOM_HEADERS", ""), re.MULTILINE)
                    names = ["OpenAI-Organization", "OpenAI-Project", *map(str.strip, custom)]
                    withheld = {name: openai.omit for name in names if name.lower() != "authorization"}
                    withheld["Authorization"] = f"Bearer {self._key()}"
                self._client = openai.OpenAI(
                    api_key=self._key(), base_url=self.base_url, max_retries=0, default_headers=withheld
                )
            return self._client

    def _key(self) -> str:
        if self._key_variable is None:
            return _NO_KEY
        key = os.environ.get(self._key_variable, "").strip()
        if not key or not (key.isascii() and key.isprintable()):
            # Not quoted, in case the key itself was given in place of its variable's name.
            variable = "that --api-key-env names" if self._key_is_named_by_user else self._key_variable
            raise InputError(f"The environment variable {variable} holds no usable key. Set it to your API key.")
        return key

    def _without_key(self, text: str) -> str:
        key = self._client.api_key
        return text.replace(key, "[key]") if len(key) >= _SHORTEST_SECRET else text

    def _failure(self, error: Exception) -> InputError:
        status = getattr(error, "status_code", 0)
        if status in (401, 403):
            # Servers echo parts of a wrong key, so their words are left out.
            source = "the key" if self._key_variable else "a request without a key"
            remedy = f"Check {self._key_variable}." if self._key_variable else "Name its variable with --api-key-env."
            return InputError(f"{self.base_url} refused {source} (status {status}). {remedy}")
        if status == 429 or status >= 500:
            remedy = "Wait, or lower --concurrency, and repeat the command"
        else:
            remedy = "Check --base-url, the model's name and that it takes images, and repeat the command"
        said = self._without_key(str(error))[:_ERROR_SHOWN].rstrip(".")
        return InputError(f"{self.name} at {self.base_url} failed: {said}. {remedy}; replies so far are kept.")


def _may_pass(error: BaseException) -> bool:
    import openai

    status = getattr(error, "status_code", 0)
    return isinstance(error, openai.APIConnectionError) or status in (408, 409, 429) or status >= 500


def _wait(error: BaseException | None, attempt: int) -> float:
    """Seconds before the next attempt: what the server asks for, or else 2, 4, 8 and so on, and a little more."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 < (asked := float(headers[name]) * unit) <= _LONGEST_WAIT:
                return asked
    return min(2 ** min(attempt, 10), 60) * random.uniform(1, 1.2)


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.strip().isprintable():
        raise InputError("The base URL is not a web address. Write it as in http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError("The base URL is saved with a run, so it may hold no password or query. Use --api-key-env.")
    return url.strip().rstrip("/").removesuffix("/chat/completions")


def _as_sent(message: Message) -> dict[str, Any]:
    if all(isinstance(part, str) for part in message.parts):  # the one form that every server takes in every role
        return {"role": message.role, "content": "".join(map(str, message.parts))}
    return {"role": message.role, "content": [_part_as_sent(part) for part in message.parts]}


def _part_as_sent(part: str | Image.Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    file = io.BytesIO()
    Image.frombytes(part.mode, part.size, part.tobytes()).save(file, "PNG")  # the pixels alone, without metadata
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _shrunk(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(message["content"], str):
        return message
    return message | {
        "content": [part if part["type"] == "text" else _within_limits(part) for part in message["content"]]
    }


def _within_limits(part: dict[str, Any]) -> dict[str, Any]:
    url = part["image_url"]["url"]
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        picture = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    if len(url) <= _MOST_PICTURE_BYTES and max(picture.size) <= _LONGEST_SIDE:
        return part
    picture.thumbnail((_SHRUNK_SIDE, _SHRUNK_SIDE), Image.Resampling.LANCZOS)
    picture.save(file := io.BytesIO(), "JPEG", quality=90)  # pure noise of this size stays under the limit
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
