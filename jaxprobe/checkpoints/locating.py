"""Finding a checkpoint by hub id, short name or folder, converted or not."""

import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from jaxprobe.checkpoints import hub
from jaxprobe.checkpoints.converted import is_converted, read_manifest, stored_parameters
from jaxprobe.checkpoints.mapping import Parameter, map_tensors, parameter_shapes
from jaxprobe.checkpoints.published import WEIGHT_FILES, list_tensors
from jaxprobe.core.errors import InputError
from jaxprobe.families.family import Family
from jaxprobe.families.registry import catalogue, family_of
from jaxprobe.families.settings import read_json

_NOT_SETTINGS = ("*.index.json", "trainer_state.json")

ModelName = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the hub id, or the published folder's name
    source: str  # the hub id or folder from which the published files can be had
    revision: str | None
    family: Family
    parameters: dict[str, Parameter]
    converted: bool = False

    @property
    def files(self) -> dict[str, Path]:
        """The config, tokenizer and processor files."""
        return {
            path.name: path
            for path in sorted(self.family.folder.iterdir())
            if _matches(path, hub.SMALL_FILES) and not _matches(path, _NOT_SETTINGS)
        }


def weights_folder() -> Path:
    return Path(os.environ.get("JAXPROBE_WEIGHTS", "weights"))


def locate(model: ModelName, prefer_converted: bool = True) -> Checkpoint:
    folder = Path(model).expanduser()
    if os.fspath(model) and folder.is_dir():
        if is_converted(folder):
            return _converted(folder)
        return _published(folder, folder.resolve().name, str(folder.resolve()), None)
    name, _, revision = os.fspath(model).partition("@")
    if not isinstance(model, str) or name.startswith((".", "/", "~")) or folder.exists():
        raise InputError(f"There is no checkpoint folder at {folder}. Give a folder or a hub id.")
    hub_id = next((record.hub_id for _, record in catalogue() if record.name.lower() == name.lower()), name)
    local = weights_folder() / hub_id.rpartition("/")[2]
    if prefer_converted and is_converted(local):
        manifest = read_manifest(local)
        same_model = "/" not in name or manifest["source"].lower() == hub_id.lower()
        if same_model and revision in ("", manifest["revision"]):
            return _converted(local)
    return _download(hub_id, revision or None)


def _download(hub_id: str, revision: str | None) -> Checkpoint:
    folder = hub.fetch(hub_id, hub.SMALL_FILES, revision)
    settings = read_json(folder / "config.json")
    family_of(settings)(folder, settings, stores_head=True).table()  # refuse a config before fetching its weights
    hub.fetch(hub_id, WEIGHT_FILES, revision=folder.name)
    return _published(folder, hub_id, hub_id, revision=folder.name)


def _published(folder: Path, name: str, source: str, revision: str | None) -> Checkpoint:
    settings = read_json(folder / "config.json")
    kind = family_of(settings)
    stored = list_tensors(folder)
    tensors = {kind.canonical(stored_name): tensor for stored_name, tensor in stored.items()}
    if len(tensors) < len(stored):
        raise InputError(f"{folder} stores some tensors under two names. Remove the stale files.")
    family = kind(folder, settings, stores_head=kind.head in tensors)
    return Checkpoint(name, source, revision, family, map_tensors(family, tensors))


def _converted(folder: Path) -> Checkpoint:
    manifest = read_manifest(folder)
    settings = read_json(folder / "files" / "config.json")
    parameters = stored_parameters(folder, manifest)
    family = family_of(settings)(folder / "files", settings, stores_head="decoder/ends/head" in parameters)
    expected, found = parameter_shapes(family), {path: parameter.shape for path, parameter in parameters.items()}
    for path in sorted(expected.keys() | found.keys()):
        if expected.get(path) != found.get(path):
            raise InputError(
                f"In {folder}, {path} has shape {found.get(path)}; its config implies {expected.get(path)}."
            )
    return Checkpoint(manifest["name"], manifest["source"], manifest["revision"], family, parameters, converted=True)


def _matches(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(path.name, pattern) for pattern in patterns)
