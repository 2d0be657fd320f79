"""Claiming, resuming, finishing and opening a run folder, whose manifest says which run it holds."""

import json
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import xarray as xr

from jaxprobe.devices import hosts
from jaxprobe.errors import InputError
from jaxprobe.runs import formats
from jaxprobe.runs.first_host import FirstHostStorage
from jaxprobe.runs.formats import to_json, write_tables
from jaxprobe.runs.views import Thumbnails, View, write_thumbnails, write_views
from jaxprobe.util.bucket import Url
from jaxprobe.util.files import digest
from jaxprobe.util.invocation import command_line
from jaxprobe.util.storage import Storage

FORMAT = "jaxprobe run"
FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_FIELDS = {"format_version": int, "command": str, "identity": dict, "info": dict, "complete": bool}
_PACKAGES = ("jaxprobe", "jax", "jaxlib", "flax", "numpy", "scipy", "transformers", "tokenizers", "pillow", "xarray")
_ABSENT = object()
_ARRAYS = "arrays.safetensors"
_CHUNKS = "chunks"
_DIFFERENCES_SHOWN = 3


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
    storage.write(_MANIFEST, f"{to_json(manifest, indent=2)}\n".encode())


def read_manifest(storage: Storage) -> dict[str, Any] | None:
    """The manifest, or None if the folder has none of ours."""
    data = storage.read(_MANIFEST)
    if data is None:
        return None
    damaged = InputError(f"{storage.root / _MANIFEST} is damaged. Restore it from a copy, or use another folder.")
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


class RunFolder:
    """A folder that one run writes its chunks and its result to. Get one from `RunFolder.claim`."""

    def __init__(self, storage: Storage, manifest: dict[str, Any]) -> None:
        self._storage = storage
        self._manifest = manifest

    @classmethod
    @contextmanager
    def claim(
        cls,
        path: str | os.PathLike[str],
        command: str,
        identity: Mapping[str, Any],
        info: Mapping[str, Any] | None = None,
    ) -> Iterator[Self]:
        """Create the folder or resume the run in it, as its only writer.

        Args:
            identity: All that determines the numbers, as JSON. A folder with results of another identity is refused.
            info: Facts to record that do not bar a resume. A resumed run keeps those of its first start.
        """
        hosts.check_same("their settings, data or weights", to_json([command, identity]))
        storage = FirstHostStorage(path)
        _resumable(storage, command, identity, partial=False)  # first, to leave no lock file in a foreign folder
        with storage.exclusive():
            manifest = _resumable(storage, command, identity, partial=False)
            if manifest is None:
                manifest = new_manifest(command, identity, info or {})
                write_manifest(storage, manifest)
            yield cls(storage, manifest)

    @staticmethod
    def check(path: str | os.PathLike[str], command: str, partial_identity: Mapping[str, Any]) -> bool:
        """Refuse early a folder that `claim` would refuse, going by the keys given. Writes nothing.

        Returns whether there is a run to resume.
        """
        return _resumable(FirstHostStorage(path), command, partial_identity, partial=True) is not None

    @property
    def path(self) -> Path | str:
        return self._storage.root

    def remember(self, name: str, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
        """The chunk `name`, computed and stored unless a whole one is there."""
        stored = self._read(name)
        if stored is not None:
            return stored
        self.save(name, compute())
        return self.load(name)  # so that a first run goes on from just what a resumed one would

    def has(self, name: str) -> bool:
        """Whether the chunk is there and passes its checksum."""
        return self._read(name) is not None

    def load(self, name: str) -> xr.Dataset:
        stored = self._read(name)
        if stored is None:
            raise InputError(f"Chunk {name!r} of {self.path} is missing or damaged. Repeat the command to compute it.")
        return stored

    def save(self, name: str, dataset: xr.Dataset) -> None:
        self._storage.write(chunk_file(name), formats.encode(dataset))

    def finish(self, dataset: xr.Dataset, views: Sequence[View] = (), thumbnails: Thumbnails | None = None) -> None:
        """Write the result, its tables, its views and the examples' thumbnails, and then mark the run complete."""
        self._storage.write(_ARRAYS, formats.encode(dataset))
        tables = write_tables(self._storage, dataset)
        for name in self._manifest.get("tables", {}).get("files", []):
            if name not in tables["files"] and re.fullmatch(r"[\w.-]+\.csv", name):
                self._storage.write(name, b"")  # an earlier result's table must not pass for this one's
        write_views(self._storage, views)
        if thumbnails is not None and thumbnails.jpegs:
            write_thumbnails(self._storage, thumbnails)
        finished = {"complete": True, "tables": tables, "views": len(views), "command_line": command_line.get()}
        write_manifest(self._storage, self._manifest | finished)

    def _read(self, name: str) -> xr.Dataset | None:
        return formats.decode(self._storage.read(chunk_file(name)))


def open_run(path: str | os.PathLike[str]) -> xr.Dataset:
    """Reads the results of a finished run. It needs neither the model nor the data.

    Args:
        path: The run folder that a command's `--out` or a `Study` wrote, on a disk or at a `gs://` URL.

    Returns:
        The run's labelled arrays. `attrs["manifest"]` holds its settings, and the versions that it ran with.

    Raises:
        InputError: There is no run at `path`, or it is unfinished or damaged.

    Example:
        ```python
        with jp.Study(model, params, processor, "examples.jsonl", "runs/direct") as study:
            effects = study.map("direct effects", lambda case: jp.direct_effects(model, params, case.prompt))
            study.finish(study.summarise(effects))
        run = jp.open_run("runs/direct")
        print(run.effect.sel(layer=2).values, run.attrs["manifest"]["info"]["model"])
        ```
    """
    return read_run(FirstHostStorage(path))


def read_run(storage: Storage) -> xr.Dataset:
    manifest = read_manifest(storage)
    if manifest is None:
        raise InputError(f"There is no run at {storage.root}. Give the folder that a command wrote with --out.")
    repeat = f"Repeat its `jaxprobe {manifest['command']}` command"
    if not manifest["complete"]:
        raise InputError(f"The run in {storage.root} is not finished. {repeat} to resume it.")
    dataset = formats.decode(storage.read(_ARRAYS))
    if dataset is None:
        raise InputError(f"{storage.root / _ARRAYS} is missing or damaged. {repeat} to write it again.")
    return dataset.assign_attrs(manifest=manifest)


def _resumable(storage: Storage, command: str, identity: Mapping[str, Any], *, partial: bool) -> dict[str, Any] | None:
    """The manifest of the run to resume, or None if the folder is free. Refuses any other folder."""
    storage.check_writable()
    if storage.is_empty():
        return None
    manifest = read_manifest(storage)
    if manifest is None:
        raise InputError(f"{storage.root} is not empty and is not a run folder. Choose a new or empty output folder.")
    # In a bucket the writer of a run without results may be alive, so the identity there never changes.
    may_give_way = not manifest["complete"] and not isinstance(storage.root, Url)
    if may_give_way and storage.is_empty(_CHUNKS) and storage.read(_ARRAYS) is None:
        return None
    if manifest["command"] != command:
        found = [f"the command was `{manifest['command']}` and is now `{command}`"]
    else:
        found = list(differences(manifest["identity"], json.loads(to_json(identity)), partial=partial))
    if found:
        more = f" (and {len(found) - _DIFFERENCES_SHOWN} more)" if len(found) > _DIFFERENCES_SHOWN else ""
        raise InputError(
            f"{storage.root} holds another run: {'; '.join(found[:_DIFFERENCES_SHOWN])}{more}. "
            "Choose another output folder, or repeat the earlier settings to resume."
        )
    return manifest


def chunk_file(name: str) -> str:
    # The digest keeps apart names that differ only in case or punctuation.
    return f"{_CHUNKS}/{re.sub(r'[^A-Za-z0-9]+', '-', name)[:60]}-{digest(name)[:16]}.safetensors"
