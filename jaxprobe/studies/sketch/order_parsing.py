"""Reading an order of parts out of a model's reply."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rapidfuzz.distance import OSA

_MAX_CHARACTERS = 20_000
_SHORTEST_MISSPELT = 5  # letters; among shorter words, one letter makes another word
_THINKING = re.compile(r"<(think|thinking)>.*?(</\1>|\Z)", re.DOTALL | re.IGNORECASE)
_LIST_ITEM = re.compile(r"^[ \t*#]*(?:(?:step )?(\d{1,3})[.):]|[-*•] )(.*)", re.MULTILINE | re.IGNORECASE)
_CLAUSE = re.compile(r"(?:(?![:\n]|(?<!\d)[.!?]|\b(?:is|be)\b).)+|\b(?:is|be)\b")
_ANNOUNCES_PARTS = re.compile(r"\b(parts|shuffled|given)\b", re.IGNORECASE)
_ANNOUNCES_ORDER = re.compile(r"\b(order|draw)", re.IGNORECASE)
_JOINING = {"a", "an", "and", "or", "of", "on", "the", "it"}
_JOINING |= {"first", "second", "third", "then", "next", "last", "finally"}


class _Listing(NamedTuple):
    is_bare: bool  # it has names and no prose
    start: int
    end: int
    order: tuple[str, ...]


def parse_order(reply: str, parts: Sequence[str], category: str = "") -> tuple[str, ...]:
    """The parts that a reply names, each once, in its order. Case, plurals, markup and slips of one letter pass.

    A reply may repeat the question or explain itself. So the question's own list, announced as the parts, is passed
    over if they all come again. Of the lists that have every part, the last counts, and one without prose goes before
    one with. Failing that, parts count where they are first mentioned.

    Args:
        category: The object's name, whose words are then not taken for a part's ("cream" in "ice cream").
    """
    text = _THINKING.sub(" ", reply)[-_MAX_CHARACTERS:]
    names = {part: _words(part) for part in parts}

    def named(text: str) -> tuple[str, ...]:
        return _mentions(_words(text), names, _words(category))

    vocabulary = _JOINING.union(*names.values())
    unechoed = _echo(parts).sub(lambda echo: echo[0] if echo["order"] else " ", text)
    if unechoed != text and len(named(unechoed)) == len(parts):
        text = unechoed
    listings = [
        _Listing(True, *own.span(), named(own[0])) for own in _CLAUSE.finditer(text) if _only(own[0], vocabulary)
    ]
    for items in _lists(text):
        order = tuple(dict.fromkeys(part for item in items for part in named(item[2])[:1]))
        is_bare = all(_only(item[2], vocabulary) for item in items)
        listings.append(_Listing(is_bare, items[0].start(), items[-1].end(), order))
    complete = [listing for listing in listings if len(listing.order) == len(parts)]
    first = min(complete, key=lambda listing: listing.start, default=None)
    if first is not None and first.order == tuple(parts):
        lead, rest = text[: first.start].rstrip().rpartition("\n")[2], text[first.end :]
        if _ANNOUNCES_PARTS.search(lead) and not _ANNOUNCES_ORDER.search(lead) and len(named(rest)) == len(parts):
            complete, text = [listing for listing in complete if listing.start >= first.end], rest
    return max(complete).order if complete else named(text)


def _echo(parts: Sequence[str]) -> re.Pattern[str]:
    """The question's list straight after a word that announces it, and any mention of an order just before that."""
    listed = r"[ ,;]+(?:and )?".join(map(re.escape, parts))
    lead = r"(?P<order>\b(?:order|draw)[^\n.:(,]{0,40}?)?"
    return re.compile(rf"{lead}{_ANNOUNCES_PARTS.pattern}[ :,]+{listed}\b", re.IGNORECASE)


def _words(text: str) -> list[str]:
    """In lower case and in the singular, roughly: both sides of a comparison go through this."""
    words = re.findall(r"[^\W_]+", text.casefold())
    return [re.sub(r"(?<=ch|sh)es$|(?<=[^s])s$", "", re.sub(r"(?<=ea)ves$", "f", word)) for word in words]


def _alike(word: str, meant: str) -> bool:
    return word == meant or (len(meant) >= _SHORTEST_MISSPELT and word[0] == meant[0] and OSA.distance(word, meant) < 2)


def _only(clause: str, vocabulary: set[str]) -> bool:
    return all(word.isdigit() or any(_alike(word, known) for known in vocabulary) for word in _words(clause))


def _lists(text: str) -> Iterator[list[re.Match[str]]]:
    """The items of each bulleted or numbered list. Where there are numbers, bullets are their details."""
    items = list(_LIST_ITEM.finditer(text))
    current: list[re.Match[str]] = []
    for item in [item for item in items if item[1]] or items:
        # A numbered list starts again at 1, and a bulleted one after a line that is not indented.
        if current and (item[1] == "1" if item[1] else re.search(r"\n\S", text[current[-1].end() : item.start()])):
            yield current
            current = []
        current.append(item)
    if current:
        yield current


def _mentions(words: list[str], names: dict[str, list[str]], category: list[str]) -> tuple[str, ...]:
    free = [True] * len(words)
    first: dict[str, int] = {}

    def claim(part: str | None, phrase: list[str], exactly: bool) -> None:
        same = str.__eq__ if exactly else _alike
        for start in range(len(words) - len(phrase) + 1 if phrase else 0):
            where = slice(start, start + len(phrase))
            if all(free[where]) and all(map(same, words[where], phrase)):
                free[where] = [False] * len(phrase)
                if part is not None:
                    first[part] = min(start, first.get(part, start))

    # Longer names go first, so that "wings" is not found within "decoration on wings".
    phrases: list[tuple[str | None, list[str]]] = [*names.items(), (None, category)]
    for part, phrase in sorted(phrases, key=lambda pair: -len(pair[1])):
        claim(part, phrase, exactly=True)
    for part in sorted(names.keys() - first.keys(), key=lambda part: (-len(names[part]), part)):
        claim(part, names[part], exactly=False)
    for part in [part for part in names if part not in first]:  # "wings" for "front wings", if no other part has it
        others = _JOINING.union(*(phrase for other, phrase in names.items() if other != part))
        for word in names[part]:
            if word not in others:
                claim(part, [word], exactly=True)
    return tuple(sorted(first, key=first.__getitem__))
