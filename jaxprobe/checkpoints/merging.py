"""Merging an adapter into a checkpoint's parameters, in float32 and one layer at a time."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from jaxprobe.checkpoints.adapters import Change
from jaxprobe.checkpoints.mapping import Parameter, expected_tensors, flatten, from_pieces, sources_of
from jaxprobe.core.errors import InputError
from jaxprobe.families.family import Family
from jaxprobe.families.tensors import Stored

_EMBEDDING, _HEAD = "decoder/ends/embedding", "decoder/ends/head"
# The levels that transformers adds, drops or moves between a file and a loaded model, and between its versions.
_WRAPPERS = {"model", "language_model", "vision_model"}


def merge(
    family: Family, parameters: Mapping[str, Parameter], changes: Mapping[str, Change]
) -> tuple[Family, dict[str, Parameter]]:
    """A tied head is untied when the adapter changes it or the embedding, since PEFT changes each on its own."""
    untied = type(family)(family.folder, family.settings, True, family.companion_folder)
    table, merged = untied.table(), dict(parameters)
    changes = _under_stored_names(untied, changes)
    ends = table[_EMBEDDING].name, table[_HEAD].name
    if family.decoder.tied and any(name in changes for name in ends):
        family, merged[_HEAD] = untied, merged[_EMBEDDING]
        shared = [changes[name].whole for name in ends if name in changes and not changes[name].is_copy]
        for name in ends:
            own = changes.get(name, Change())
            changes[name] = replace(own, whole=own.whole or next(filter(None, shared), None))
    for path, base in merged.items():
        own_changes = [changes.get(name, Change()) for name in sources_of(table[path], base.shape)]
        if any(change.whole or change.update for change in own_changes):
            pieces = partial(_merged_pieces, table[path], base, own_changes)
            merged[path] = from_pieces(base.shape, np.dtype(np.float32), pieces)
    return family, merged


def _merged_pieces(stored: Stored, base: Parameter, changes: list[Change]) -> Iterator[np.ndarray]:
    pieces = base.pieces() if base.pieces else base.read(base.dtype).reshape(len(changes), -1)
    for piece, change in zip(pieces, changes, strict=True):
        values = piece if change.whole is None else flatten(stored, change.whole)
        # A table only picks and reorders, so it may be applied to the update alone.
        yield values if change.update is None else values.astype(np.float32) + flatten(stored, change.update)


def _under_stored_names(family: Family, changes: Mapping[str, Change]) -> dict[str, Change]:
    expected = expected_tensors(family)
    by_core: dict[str, list[str]] = {}
    for name in expected:
        by_core.setdefault(_core(name), []).append(name)
    renamed: dict[str, Change] = {}
    unmapped = []
    for name, change in changes.items():
        spellings = [family.canonical(name), family.canonical(name.removeprefix("model."))]
        found = [spellings[0]] if spellings[0] in expected else by_core.get(_core(name), [])
        if len(found) != 1 or found[0] in renamed:
            if found or not _is_dropped(family, spellings):
                unmapped.append(name)
            continue
        for tensor in filter(None, (change.whole, change.update)):
            if tensor.shape != expected[found[0]] or isinstance(tensor.dtype, str):
                raise InputError(
                    f"The adapter makes {name} {tensor.dtype} of shape {tensor.shape}; the model has "
                    f"{expected[found[0]]}. Give the base that it was trained on. If tokens were added, "
                    "merge it with PEFT's merge_and_unload, and load the saved model."
                )
        renamed[found[0]] = change
    if unmapped:
        more = f" and {len(unmapped) - 3} more" if len(unmapped) > 3 else ""
        raise InputError(
            f"The adapter changes tensors that this {family.name} checkpoint lacks: {', '.join(unmapped[:3])}{more}. "
            "Give the base that it was trained on, or merge it with the code that trained it."
        )
    return renamed


def _core(name: str) -> str:
    return ".".join(level for level in name.split(".") if level not in _WRAPPERS)


def _is_dropped(family: Family, spellings: Collection[str]) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in family.dropped() for name in spellings)
