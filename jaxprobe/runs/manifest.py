"""The manifest: which run a folder holds, and whether it is finished."""

import json
import platform
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from jaxprobe.core.errors import InputError
from jaxprobe.runs.arrays import to_json
from jaxprobe.runs.storage import Storage

FORMAT = "jaxprobe run"
FORMAT_VERSION = 1
_FILE = "manifest.json"
_FIELDS = {"format_version": int, "command": str, "identity": dict, "info": dict, "complete": bool}
_PACKAGES = ("jaxprobe", "jax", "jaxlib", "flax", "numpy", "scipy", "transformers", "tokenizers", "pillow", "xarray")
_ABSENT = object()


def new_manifest(command: str, identity: Mapping[str, Any], info: Mapping[str, Any]) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "command": command,
        "complete": False,
        "identity": identity,
        "info": {**info, "started": datetime.now(UTC).isoformat(timespec="seconds"), "versions": versions},
    }
    return json.loads(to_json(manifest))


def write_manifest(storage: Storage, manifest: Mapping[str, Any]) -> None:
    storage.write(_FILE, f"{to_json(manifest, indent=2)}\n".encode())


def read_manifest(storage: Storage) -> dict[str, Any] | None:
    """The manifest, or None if the folder has none of ours."""
    data = storage.read(_FILE)
    if data is None:
        return None
    damaged = InputError(f"{storage.root / _FILE} is damaged. Restore it from a copy, or use another folder.")
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError):
        raise damaged from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        return None
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{storage.root} is in run format {version}, and this jaxprobe reads up to format {FORMAT_VERSION}. "
            "Upgrade jaxprobe."
        )
    if not all(isinstance(manifest.get(field), kind) for field, kind in _FIELDS.items()):
        raise damaged
    return manifest


def differences(stored: Any, given: Any, *, partial: bool, where: str = "") -> Iterator[str]:
    """Each place where two JSON values part, in words. `partial` skips the keys that `given` lacks, at any depth."""
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in given if partial else {**given, **stored}:
            inner = f"{where}.{key}" if where else key
            yield from differences(stored.get(key, _ABSENT), given.get(key, _ABSENT), partial=partial, where=inner)
    elif isinstance(stored, list) and isinstance(given, list):
        if len(stored) != len(given):
            yield f"{where} had {len(stored)} entries and now has {len(given)}"
        else:
            for index, pair in enumerate(zip(stored, given, strict=True)):
                yield from differences(*pair, partial=partial, where=f"{where}[{index}]")
    elif stored != given and not (stored != stored and given != given):  # NaN is the same setting as NaN
        yield f"{where} was {_brief(stored)} and is now {_brief(given)}"


def _brief(value: Any) -> str:
    if value is _ABSENT:
        return "not set"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 90 else f"{text[:55]}...{text[-30:]}"
