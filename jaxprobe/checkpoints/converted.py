"""Our own checkpoint format.

jaxprobe.json   the manifest, written last
files/          the published config, tokenizer and processor files
params/000 ...  Orbax checkpoints, each holding some of the parameters, so that writing needs little memory
"""

import gc
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import numpy as np

from jaxprobe.checkpoints.mapping import Parameter
from jaxprobe.core.errors import InputError
from jaxprobe.families.settings import read_json

FORMAT_VERSION = 1
MANIFEST = "jaxprobe.json"
PART_BYTES = 2**29


def is_converted(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    version = manifest.get("format_version")
    if version != FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}; this jaxprobe reads {FORMAT_VERSION}. Upgrade it.")
    return manifest


def stored_parameters(folder: Path, manifest: Mapping[str, Any]) -> dict[str, Parameter]:
    restore = lru_cache(maxsize=1)(partial(_restore, folder))  # parameters are listed part by part

    def read(path: str, part: str, dtype: np.dtype) -> np.ndarray:
        return restore(part)[_key(path)].astype(dtype, copy=False)

    return {
        path: Parameter(tuple(entry["shape"]), jnp.dtype(entry["dtype"]), partial(read, path, entry["part"]))
        for path, entry in manifest["parameters"].items()
    }


def write_converted(
    out: Path,
    files: Mapping[str, Path],
    parameters: Mapping[str, Parameter],
    dtype: np.dtype | None,
    facts: Mapping[str, Any],
    advance: Callable[[int, int], None],
) -> None:
    """Write beside `out` and rename at the end, so that `out` is either absent or whole."""
    out = out.resolve()
    draft, lock = (out.with_name(f".{out.name}.{suffix}") for suffix in ("unfinished", "lock"))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock, timeout=0):
            try:
                shutil.rmtree(draft, ignore_errors=True)
                _write(draft, files, parameters, dtype, facts, advance)
                draft.rename(out)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
                lock.unlink(missing_ok=True)
    except filelock.Timeout as error:
        raise InputError(f"Another process is converting into {out}. Wait for it, or choose another folder.") from error
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error}. Free some space, or choose another folder.") from error


def _write(
    folder: Path,
    files: Mapping[str, Path],
    parameters: Mapping[str, Parameter],
    dtype: np.dtype | None,
    facts: Mapping[str, Any],
    advance: Callable[[int, int], None],
) -> None:
    for name, source in files.items():
        (folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / "files" / name)
    entries: dict[str, Any] = {}
    for index, paths in enumerate(_parts(parameters)):
        part = f"{index:03d}"
        dtypes = {path: parameters[path].dtype if dtype is None else dtype for path in paths}
        _save(folder / "params" / part, {_key(path): parameters[path].read(dtypes[path]) for path in paths})
        gc.collect()  # Orbax leaves the part in a reference cycle, where it would stay beside the next
        entries |= {path: {"part": part, "shape": parameters[path].shape, "dtype": dtypes[path].name} for path in paths}
        advance(len(entries), len(parameters))
    manifest = {"format_version": FORMAT_VERSION, **facts, "parameters": entries}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def _parts(parameters: Mapping[str, Parameter]) -> Iterator[list[str]]:
    paths: list[str] = []
    size = 0
    for path, parameter in parameters.items():
        own = int(np.prod(parameter.shape)) * parameter.dtype.itemsize
        if paths and size + own > PART_BYTES:
            yield paths
            paths, size = [], 0
        paths.append(path)
        size += own
    yield paths


def _key(path: str) -> str:
    return path.replace("/", ".")


def _save(folder: Path, arrays: dict[str, np.ndarray]) -> None:
    import orbax.checkpoint as ocp

    host = jax.local_devices(backend="cpu")[0]
    tree = jax.device_put(arrays, host, may_alias=True)  # Orbax would copy NumPy arrays
    chunks = {name: ocp.SaveArgs(chunk_byte_size=2**25) for name in arrays}
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            checkpointer.save(
                folder, args=ocp.args.PyTreeSave(tree, save_args=chunks, ocdbt_target_data_file_size=2**27)
            )
    except ValueError as error:  # TensorStore's type for a failed write
        raise OSError(str(error).split(" [")[0]) from error


def _restore(folder: Path, part: str) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    names = [_key(path) for path, entry in read_manifest(folder)["parameters"].items() if entry["part"] == part]
    as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            return checkpointer.restore(
                folder.resolve() / "params" / part, args=ocp.args.PyTreeRestore(restore_args=as_numpy)
            )
    except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception
        raise InputError(f"{folder} is damaged: params/{part} cannot be read. Copy or convert it again.") from error
