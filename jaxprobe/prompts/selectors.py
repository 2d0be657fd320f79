"""Token groups named apart from any prompt, for the command line and for datasets."""

import re
from collections.abc import Callable
from functools import reduce
from operator import or_

from jaxprobe.core.errors import InputError, unknown
from jaxprobe.core.groups import Group
from jaxprobe.prompts.prompt import Prompt

NAMED = ("all", "image", "text", "last", "reply", "prompt")
_FORMS = (*NAMED, "span:WORDS", "span:WORDS#N", "box:LEFT:TOP:RIGHT:BOTTOM", "position:N")
_UNION = rf"\+(?=(?:{'|'.join(NAMED)})(?:\+|$)|span:|box:|position:)"

Selector = Group | str | Callable[[Prompt], Group]


def select(prompt: Prompt, selector: Selector) -> Group:
    """A group itself, a function of the prompt, or a name such as `text`, `span:the cat` or `image+last`."""
    if isinstance(selector, str):
        return parse_selector(selector)(prompt)
    group = selector(prompt) if callable(selector) else selector
    if not isinstance(group, Group):
        raise InputError(f"Expected a token group, its name, or a function that makes one from a prompt: {group!r}.")
    return group


def parse_selector(name: str) -> Callable[[Prompt], Group]:
    if not isinstance(name, str):
        raise InputError("This takes a token group's name, such as 'last', which holds for any prompt.")
    terms = [_parse_term(term.strip()) for term in re.split(_UNION, name)]
    return lambda prompt: reduce(or_, (term(prompt) for term in terms))


def _parse_term(term: str) -> Callable[[Prompt], Group]:
    if term == "prompt":
        return lambda prompt: ~prompt.reply
    if term in NAMED:
        return lambda prompt: getattr(prompt, term)
    if span := re.fullmatch(r"span:(.+?)(?:#(-?\d+))?", term, re.DOTALL):
        return lambda prompt: prompt.span(span[1], None if span[2] is None else int(span[2]))
    if re.fullmatch(r"box(:-?\d+(\.\d*)?){4}", term):
        return lambda prompt: prompt.box([float(edge) for edge in term.split(":")[1:]])
    if position := re.fullmatch(r"position:(\d+)", term):
        return lambda prompt: prompt.position(int(position[1]))
    raise unknown("token group", term, _FORMS)
