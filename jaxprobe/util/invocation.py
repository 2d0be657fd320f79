"""The command line that is being run, which a run folder records so that its report can repeat it."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from jaxprobe.util.text import printable_lines

command_line: ContextVar[list[str] | None] = ContextVar("command_line", default=None)  # None in a Python script


@contextmanager
def invoked_with(arguments: Sequence[str]) -> Iterator[None]:
    token = command_line.set(["jaxprobe", *arguments])
    try:
        yield
    finally:
        command_line.reset(token)


def shell_word(word: str) -> str:
    """Text that a shell reads back as just this argument."""
    if printable_lines(word) == word:
        return shlex.quote(word)
    # A page cannot show these characters, so they are spelt out as bash and zsh read them.
    data = word.encode(errors="surrogateescape")
    return "$'" + "".join(chr(byte) if bytes([byte]).isalnum() else f"\\x{byte:02x}" for byte in data) + "'"
