"""Writes docs/reference.md from the docstrings of the public names, and from the commands' flags."""

import ast
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import griffe
import typer

from jaxprobe.cli.main import app

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "reference.md"
STUDIES = ("sketch", "relations", "overlays")
# The core names are listed by the folder that defines them.
TOPICS = {
    "Models": ("model", "checkpoints"),
    "Prompts": ("prompts",),
    "Edits, captures and metrics": ("interventions",),
    "Sweeps": ("sweeps", "engine"),
    "Probes, subspaces and dictionaries": ("representations",),
    "Figures and reports": ("reports", "studies"),
    "Datasets": ("runs", "grounding"),
    "Hosted models and errors": ("hosted", "errors"),
}
INTRODUCTION = """\
# Reference

This page defines what is public: the names, members and flags that it lists keep working in later releases. `make docs`
writes it from the docstrings and the flags, so make any change there.

The examples assume the imports `jp`, `jax`, `jnp` and `np`, and `model, params, processor = jp.load(...)`. `prompt` and
`corrupt` ask one question about `photo.jpg` and `mirrored.jpg`, with the answers Left and Right. `examples.jsonl` is a
[data file](datasets.md#data-files), and `dictionary` is the folder of a sparse dictionary. A type that is listed
without `jp.` is one that you receive and need not import.
"""


def exported(package: griffe.Module, folder: str) -> dict[str, griffe.Object]:
    """What the folder's `__init__.pyi` imports, without the subpackages."""
    found = {}
    for line in ast.parse((ROOT / folder / "__init__.pyi").read_text()).body:
        if isinstance(line, ast.ImportFrom):
            module = ".".join([*folder.split("/")[1:], line.module or ""])
            found |= {own.name: defined(package[f"{module}.{own.name}"]) for own in line.names}
    return {name: item for name, item in sorted(found.items()) if not item.is_module}


def defined(item: griffe.Object | griffe.Alias) -> griffe.Object:
    return item.final_target if isinstance(item, griffe.Alias) else item


def members(item: griffe.Object) -> list[griffe.Object]:
    """Those with a docstring and no leading underscore. Operators such as `__or__` count, given a docstring."""
    listed = map(defined, item.all_members.values()) if item.is_class else ()
    return [own for own in listed if own.docstring and not re.match(r"_(?!_)|__(post_)?init__", own.name)]


def sections(item: griffe.Object) -> list[griffe.DocstringSection]:
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    return item.docstring.parse("google", **options) if item.docstring else []


def types_given(package: griffe.Module, item: griffe.Object) -> Iterator[griffe.Object]:
    """Our documented classes that it returns, or that its public members return or hold."""
    annotations = [own.annotation for own in (item, *members(item)) if not own.is_class]
    for section in sections(item):
        if section.kind.value == "attributes":
            annotations += [own.annotation for own in section.value]
    for annotation in annotations:
        for name in annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else ():
            if isinstance(name, griffe.ExprName) and name.canonical_path.startswith("jaxprobe."):
                found = defined(package[name.canonical_path.removeprefix("jaxprobe.")])
                if found.is_class and found.docstring:
                    yield found


def signature(name: str, item: griffe.Object) -> str:
    """Without the arguments' types, which are long, and which an editor shows."""
    kinds, words = griffe.ParameterKind, []
    for own in item.parameters:
        if own.name in ("self", "cls") or own.name.startswith("_"):
            continue
        if own.kind is kinds.keyword_only and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(own.kind)
        words.append(stars + own.name if stars else own.name if own.default is None else f"{own.name}={own.default}")
    returns = f" -> {item.returns}" if item.is_function and item.returns else ""
    line = f"{name}({', '.join(words)}){returns}"
    return textwrap.fill(line, 88, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)


def one_line(text: str) -> str:
    return " ".join(text.split())


def prose(item: griffe.Object) -> Iterator[str]:
    for section in sections(item):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind == "admonition":
            yield section.value.description
        elif kind in ("parameters", "attributes"):
            yield "Arguments:" if kind == "parameters" else "Attributes:"
            yield "\n".join(f"- `{own.name}`: {one_line(own.description)}" for own in section.value)
        elif kind in ("returns", "yields"):
            yield from (f"{kind.capitalize()}: {one_line(own.description)}" for own in section.value)
        elif kind in ("raises", "warns"):
            yield from (f"{kind.capitalize()} `{own.annotation}`: {one_line(own.description)}" for own in section.value)
        else:
            raise ValueError(f"The reference cannot show the {kind} section in the docstring of {item.path}.")


def entry(name: str, item: griffe.Object) -> Iterator[str]:
    yield f"### `{name}`"
    # Users make a class themselves only if its docstring gives the arguments or shows the call.
    is_made = item.is_class and name.startswith("jp.") and item.docstring
    if item.is_function or (is_made and re.search(rf"^Args:|\.{item.name}\(", item.docstring.value, re.MULTILINE)):
        yield f"```python\n{signature(name, item)}\n```"
    yield from prose(item)
    values = [own for own in members(item) if not own.is_function]
    if values:
        yield "Properties:"
        yield "\n".join(f"- `{own.name}`: {one_line(own.docstring.value)}" for own in values)
    for own in members(item):
        if own.is_function:
            yield f"#### `{item.name}.{own.name}`"
            yield f"```python\n{signature(own.name, own)}\n```"
            yield from prose(own)


def names() -> Iterator[str]:
    package = griffe.load("jaxprobe", search_paths=[ROOT], allow_inspection=False)
    topic_of = {folder: title for title, folders in TOPICS.items() for folder in folders}
    topics: dict[str, list[tuple[str, griffe.Object]]] = {title: [] for title in TOPICS}
    for name, item in exported(package, "jaxprobe").items():
        topics[topic_of[item.path.split(".")[1]]].append((f"jp.{name}", item))
    for study in STUDIES:
        found = exported(package, f"jaxprobe/studies/{study}")
        topics[f"The {study} study"] = [(f"jp.{study}.{name}", item) for name, item in found.items()]
    listed = {item.path for items in topics.values() for _, item in items}
    for title, items in topics.items():
        yield f"## {title}"
        for name, item in items:  # the list grows by the types that its entries give
            yield from entry(name, item)
            for given in types_given(package, item):
                if given.path not in listed:
                    listed.add(given.path)
                    items.append((given.name, given))


class Flag(NamedTuple):
    name: str
    default: str
    help: str
    panel: str


def flag(parameter: Any) -> Flag:
    is_option = parameter.param_type_name == "option"
    name = " / ".join([*parameter.opts, *parameter.secondary_opts]) if is_option else parameter.name.upper()
    has_default = parameter.default is not None and parameter.default is not False and parameter.default != ""
    default = "required" if parameter.required else f"`{parameter.default}`" if has_default else ""
    panel = (parameter.rich_help_panel or "Other").partition(" (")[0]
    return Flag(name, default, one_line(parameter.help or ""), panel)


def table(flags: list[Flag]) -> str:
    rows = [(f"`{own.name}`", own.default, own.help.replace("|", "\\|").replace("<", "&lt;")) for own in flags]
    return "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *(f"| {' | '.join(row)} |" for row in rows)])


def leaves(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for word, own in getattr(command, "commands", {}).items():
        yield from leaves(f"{name} {word}", own)


def commands() -> Iterator[str]:
    found = dict(leaves("jaxprobe", typer.main.get_command(app)))
    flags = {name: [flag(own) for own in command.params] for name, command in found.items()}
    # A flag is shared if three commands have it alike. Where a name has several such meanings, the commonest is shared.
    counts, commonest = Counter(own for listed in flags.values() for own in listed), {}
    for own, count in counts.most_common():
        if count >= 3 and own.name.startswith("--"):
            commonest.setdefault(own.name, own)
    panels = defaultdict(list)
    for own in counts:
        if own in commonest.values():
            panels[own.panel].append(own)

    yield "## Commands"
    yield "`jaxprobe COMMAND --help` prints the same flags, and `jaxprobe --version` prints `jp.__version__`."
    for panel, shared in sorted(panels.items()):
        yield f"### {panel} flags"
        yield table(shared)
    for name, command in found.items():
        yield f"### `{name}`"
        yield one_line(command.help)
        if specific := [own for own in flags[name] if own not in commonest.values()]:
            yield table(specific)
        taken = []
        for panel, shared in sorted(panels.items()):
            has = [f"`{own.name}`" for own in shared if own in flags[name]]
            link = f"[{panel.lower()} flags](#{panel.lower().replace(' ', '-')}-flags)"
            if has:
                taken.append(f"all {link}" if len(has) == len(shared) else f"{', '.join(has)} of the {link}")
        if taken:
            yield f"Shared: {'; '.join(taken)}."


def page() -> str:
    return "\n\n".join(part.strip() for part in (INTRODUCTION, *names(), *commands())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
