"""Head sets and directions that can be saved, and applied again here or from PyTorch.

A file is safetensors; its metadata holds a JSON description under the key `jaxprobe`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import xarray as xr
from jaxtyping import Float, Int
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from jaxprobe.errors import InputError, unknown
from jaxprobe.interventions.checks import missing_cell
from jaxprobe.interventions.edits import Edit, affine, project_out, steer
from jaxprobe.interventions.indices import check_range
from jaxprobe.interventions.sites import SITES
from jaxprobe.model.model import Model
from jaxprobe.nn.config import DecoderConfig
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.prompts.selectors import Selector, parse_selector, select
from jaxprobe.sweeps.doubts import note_if_unmoved
from jaxprobe.util.arrays import as_array
from jaxprobe.util.files import File, check_writable, write_whole
from jaxprobe.util.notes import note
from jaxprobe.util.text import counted, short_repr

FORMAT_VERSION = 1
_OF_A_RUN = r"\..*|(chunks|views)(/.*)?|manifest\.json|arrays\.safetensors|report\.html|[^/]*\.(csv|png|npy)"

DirectionSite = Literal["resid_pre", "attn_out", "mlp_out", "resid_post"]
DIRECTION_SITES = get_args(DirectionSite)
SteeringMode = Literal["add", "project_out"]
MODES = get_args(SteeringMode)
Ranking = Literal["lowest", "highest", "magnitude"]
RANKINGS = get_args(Ranking)


@dataclass(frozen=True, eq=False)
class HeadSet:
    """A ranked set of attention heads to ablate or scale, which can be saved and applied to any prompt.

    Attributes:
        model: The model that the heads belong to.
        heads: Distinct `(layer, head)` pairs, in order of rank.
        at: The name of the tokens at which the heads' outputs are scaled.
        scale: The factor by which they are scaled. 0 ablates them.
        name: A name of your choice, which is saved with them.

    Example:
        ```python
        heads = jp.HeadSet(model, [(2, 1), (0, 4)], at="text")
        print(jp.margin(model.apply(params, prompt, heads.edit(prompt))))
        heads.save("heads.safetensors")
        assert jp.HeadSet.load("heads.safetensors", model).heads == ((2, 1), (0, 4))
        ```
    """

    model: Model = field(repr=False)
    heads: Sequence[tuple[int, int]]
    at: str = "all"
    scale: float = 0.0
    name: str = "heads"

    def __post_init__(self) -> None:
        parse_selector(self.at)
        _check_scale(self.scale)
        object.__setattr__(self, "heads", tuple(map(tuple, as_cells(self.model.config, self.heads).tolist())))

    @classmethod
    def top(cls, model: Model, effects: xr.DataArray, count: int, by: Ranking | None = None, **settings: Any) -> Self:
        """Takes the heads that matter most in a sweep's result.

        Args:
            model: The model that was swept.
            effects: Values labelled `[layer, head]`, such as `jp.sweep_heads` returns for one prompt.
            count: How many heads to take.
            by: Whether to rank by the `lowest` effect, the `highest` or its `magnitude`. The default is `lowest`,
                which takes the heads whose ablation lowers the metric most. For `jp.kl` and `jp.flip` it is `highest`.
            **settings: The new set's `at`, `scale` and `name`. By default, `at` is the sweep's own, and another gives
                a warning.

        Returns:
            The heads, in order of rank.

        Example:
            ```python
            effects = jp.sweep_heads(model, params, prompt, at="text")
            print(jp.HeadSet.top(model, effects, 3).heads)
            ```
        """
        by = by or ("highest" if effects.attrs.get("metric") in ("kl", "flip") else "lowest")
        if by not in RANKINGS:
            raise unknown("ranking", by, RANKINGS)
        if effects.attrs.get("tower") == "vision":
            raise InputError("These are heads of the vision tower, and a HeadSet holds the decoder's. Use jp.affine.")
        if set(effects.dims) != {"layer", "head"} or not 1 <= count <= effects.count():
            raise InputError(f"Cannot take {count} heads from effects labelled {dict(effects.sizes)}.")
        note_if_unmoved(effects)
        swept = effects.attrs.get("at")
        if swept == "" and "at" not in settings:
            note("These effects were measured at tokens without a name, and the set applies at all. Give it an `at`.")
        elif swept and settings.setdefault("at", swept) != swept:
            note(f"These effects were measured at {swept}, but the set applies at {settings['at']}.")
        cells = effects.stack(cell=("layer", "head"))
        keys = {"lowest": cells.values, "highest": -cells.values, "magnitude": -np.abs(cells.values)}[by]
        return cls(model, cells.cell.values[np.argsort(keys, kind="stable")[:count]].tolist(), **settings)

    def edit(self, prompt: Prompt, at: Selector | None = None) -> Edit:
        """Makes the edit that scales these heads in one prompt.

        Args:
            prompt: The prompt to edit.
            at: The tokens to edit, in place of the set's own.

        Returns:
            An edit for `model.apply`, `jp.generate` or a sweep's `fixed`.
        """
        cells = np.array(self.heads)
        group = select(prompt, self.at if at is None else at)
        return affine("z", scale=self.scale, layers=cells[:, 0], heads=cells[:, 1:], at=group)

    def save(self, path: File) -> Path:
        """Writes the heads to a safetensors file, which also names the PyTorch modules to hook.

        Args:
            path: The file to write. An existing file is replaced only if it is a head set saved by jaxprobe.

        Returns:
            The file's path.
        """
        layers = sorted({layer for layer, _ in self.heads})
        modules = [_module(self.model, "z", layer) for layer in layers]
        description = {"kind": "heads", "name": self.name, "site": "z", "layer": layers, "module": modules}
        description["head_counts"] = [self.model.config.head_counts[layer] for layer in layers]
        return _write(path, self, description, {"heads": np.array(self.heads, np.int64)})

    @classmethod
    def load(cls, path: File, model: Model, *, allow_other_model: bool = False) -> Self:
        """Reads a head set that `save` wrote.

        Args:
            path: The file to read.
            model: The model to apply it to. Other weights than those it was made for are refused, but another dtype
                is not.
            allow_other_model: Accept other weights, if the model has the same shape.

        Returns:
            The head set.
        """
        about, heads = _read(path, "heads", model, allow_other_model)
        return cls(model, heads.tolist(), about["tokens"], about["scale"], about["name"])

    def __repr__(self) -> str:
        return short_repr(
            self, counted(len(self.heads), "head"), heads=self.heads, at=self.at, scale=self.scale, name=self.name
        )


@dataclass(frozen=True, eq=False)
class Direction:
    """A steering vector with the place where it acts, which can be saved and applied to any prompt.

    Attributes:
        model: The model that the vector belongs to.
        vector: The direction. It is not normalised.
        layer: The layer at which it acts.
        at: The name of the tokens on which it acts.
        scale: The multiple of the vector that is added. Projecting out ignores it.
        site: The site at which it acts.
        mode: Whether to `add` the vector or to `project_out` the component along it.
        name: A name of your choice, which is saved with it.
        against: The name of further tokens, from which the vector is subtracted. It needs the mode `add`.

    Example:
        ```python
        vectors = jp.mean_difference(model, params, prompt, corrupt)
        direction = jp.Direction(model, vectors[1], layer=1, at="last", scale=2.0)
        print(jp.margin(model.apply(params, corrupt, direction.edit(corrupt))))
        direction.save("direction.safetensors")
        assert jp.Direction.load("direction.safetensors", model).layer == 1
        ```
    """

    model: Model = field(repr=False)
    vector: Float[np.ndarray, " width"] = field(repr=False)
    layer: int
    at: str = "all"
    scale: float = 1.0
    site: DirectionSite = "resid_post"
    mode: SteeringMode = "add"
    name: str = "direction"
    against: str | None = None

    def __post_init__(self) -> None:
        parse_selector(self.at)
        if self.against is not None:
            parse_selector(self.against)
            if self.mode != "add":
                raise InputError("Projecting out has no sign. Leave out `against`, and name all its tokens in `at`.")
        check_steering(self.site, self.mode)
        _check_scale(self.scale)
        if np.ndim(self.layer) or np.asarray(self.layer).dtype.kind not in "iu":
            raise InputError(f"A direction belongs to one layer, given as a whole number, not {self.layer!r}.")
        check_range(np.array(self.layer), self.model.config.layers, "layer")
        object.__setattr__(self, "vector", np.array(as_array(self.vector, np.float32)))
        if self.vector.shape != (self.model.config.width,) or not np.isfinite(self.vector).all():
            raise InputError(f"A direction is {self.model.config.width} finite numbers, not shape {self.vector.shape}.")

    def edit(
        self, prompt: Prompt, at: Selector | None = None, against: Selector | None = None
    ) -> Edit | tuple[Edit, Edit]:
        """Makes the edit that applies this direction to one prompt.

        Args:
            prompt: The prompt to edit.
            at: The tokens to edit, in place of the direction's own.
            against: The tokens to subtract it from, in place of the direction's own.

        Returns:
            One edit, or a pair of them if the vector is also subtracted. `model.apply` and `jp.generate` take either.
        """
        group = select(prompt, self.at if at is None else at)
        if self.mode == "project_out":
            return project_out(self.site, self.vector, layers=self.layer, at=group)
        added = steer(self.vector, self.layer, self.scale, site=self.site, at=group)
        opposed = self.against if against is None else against
        if opposed is None:
            return added
        return added, steer(self.vector, self.layer, -self.scale, site=self.site, at=select(prompt, opposed))

    def save(self, path: File) -> Path:
        """Writes the direction to a safetensors file, which also names the PyTorch module to hook.

        Args:
            path: The file to write. An existing file is replaced only if it is a direction saved by jaxprobe.

        Returns:
            The file's path.
        """
        layer = int(self.layer)
        description = {"kind": "direction", "name": self.name, "site": self.site, "layer": layer, "mode": self.mode}
        if self.against is not None:
            description["against"] = self.against
        description["module"] = _module(self.model, self.site, layer)
        return _write(path, self, description, {"direction": self.vector})

    @classmethod
    def load(cls, path: File, model: Model, *, allow_other_model: bool = False) -> Self:
        """Reads a direction that `save` wrote.

        Args:
            path: The file to read.
            model: The model to apply it to. Other weights than those it was made for are refused, but another dtype
                is not.
            allow_other_model: Accept other weights, if the model has the same shape.

        Returns:
            The direction.
        """
        about, vector = _read(path, "direction", model, allow_other_model)
        fields = [about[key] for key in ("layer", "tokens", "scale", "site", "mode", "name")] + [about.get("against")]
        return cls(model, vector, *fields)


Heads = HeadSet | Sequence[tuple[int, int]]


def as_cells(config: DecoderConfig, heads: Heads, site: str = "z") -> Int[np.ndarray, "head 2"]:
    cells = np.array(heads.heads if isinstance(heads, HeadSet) else heads)
    if (
        cells.ndim != 2
        or cells.shape[1] != 2
        or cells.dtype.kind not in "iu"
        or len(np.unique(cells, axis=0)) < len(cells)
    ):
        raise InputError(f"Heads are a list of distinct (layer, head) pairs, not {str(heads)[:200]}.")
    check_range(cells[:, 0], config.layers, "layer")
    exists = SITES[site].exists(config, per_query_head=True)
    check_range(cells[:, 1], exists.shape[1], "head")
    for layer, head in cells[~exists[*cells.T]]:
        raise missing_cell(config, SITES[site], layer, head)
    return cells


def head_list(text: str) -> tuple[tuple[int, int], ...] | None:
    """The heads of a list such as 20.10,20.12; None if the text is no such list."""
    if not re.fullmatch(r"\d{1,6}\.\d{1,6}([\s,;]+\d{1,6}\.\d{1,6})*,?", text.strip()):
        return None
    return parse_heads(re.findall(r"\d+\.\d+", text))


def parse_heads(names: Iterable[str]) -> tuple[tuple[int, int], ...]:
    return tuple((int(layer), int(head)) for layer, head in (name.split(".") for name in names))


def head_names(heads: Iterable[tuple[int, int]]) -> list[str]:
    return [f"{layer}.{head}" for layer, head in heads]


def check_steering(site: str, mode: str) -> None:
    if site not in DIRECTION_SITES:
        raise unknown("site for a direction", site, DIRECTION_SITES)
    if mode not in MODES:
        raise unknown("mode", mode, MODES)


def read_saved(path: File, kind: str) -> tuple[dict[str, Any], np.ndarray]:
    """A file's description and array, checked without a model."""
    try:
        with safe_open(path, "np") as file:
            about = json.loads(file.metadata()["jaxprobe"])
            if about["format_version"] != FORMAT_VERSION:
                raise InputError(f"{path} has format version {about['format_version']}. Upgrade jaxprobe to read it.")
            if about["kind"] != kind:
                raise InputError(f"{path} holds {about['kind']!r}, not {kind!r}.")
            _ = about["tokens"], about["scale"], about["name"], about["model"]["name"], about["model"]["fingerprint"]
            return about, file.get_tensor(kind)
    except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is missing, or is not a file of {kind} saved by jaxprobe.") from error


def check_destination(path: File | None, kind: str, run: str | None = None) -> None:
    """The place must be writable, and only a file of ours, of this kind, may be overwritten.

    It may lie in the folder `run`, but not where the run will write.
    """
    if path is None:
        return
    if run is not None and (place := Path(path).resolve()).is_relative_to(folder := Path(run).resolve()):
        if re.fullmatch(_OF_A_RUN, place.relative_to(folder).as_posix(), re.IGNORECASE):
            raise InputError(f"{path} is one of the run's own files. Choose another, such as {kind}.safetensors.")
    elif run is not None and Path(run).resolve().is_relative_to(place):
        raise InputError(f"{path} would be a folder above the run. Choose a file, such as {kind}.safetensors.")
    check_writable(Path(path))
    if not Path(path).exists():
        return
    with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
        if "jaxprobe" in (file.metadata() or {}) and set(file.keys()) == {kind}:
            return
    raise InputError(f"{path} exists and is not a file of {kind} saved by jaxprobe. Choose another file.")


def _check_scale(scale: float) -> None:
    if np.ndim(scale) or not np.isfinite(scale):
        raise InputError(f"`scale` is {scale!r}. Give one finite number.")


def _shape(model: Model) -> dict[str, int]:
    return {name: getattr(model.config, name) for name in ("layers", "heads", "head_size", "width")}


def _module(model: Model, site: str, layer: int) -> str:
    where, path = SITES[site].torch_module(model.config, layer)
    return f"{model.torch_layers}.{where}.{path.module}".rstrip(".")


def _write(path: File, item: HeadSet | Direction, description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Path:
    check_destination(path, description["kind"])
    model, path = item.model, Path(path)
    about = {
        "format_version": FORMAT_VERSION,
        **description,
        "side": SITES[description["site"]].torch_module(model.config, np.ravel(description["layer"])[0])[1].side,
        "tokens": item.at,
        "scale": float(item.scale),
        "model": {"name": model.name, "revision": model.revision, "fingerprint": model.fingerprint, **_shape(model)},
    }
    try:
        return write_whole(path, save(arrays, {"jaxprobe": json.dumps(about)}))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another file.") from error


def _read(path: File, kind: str, model: Model, allow_other_model: bool) -> tuple[dict[str, Any], np.ndarray]:
    about, array = read_saved(path, kind)
    made_for = about["model"]
    shape = {name: made_for.get(name) for name in _shape(model)}
    if shape != _shape(model):
        raise InputError(f"{path} was made for {made_for['name']}, with {shape}; {model.name} has {_shape(model)}.")
    if made_for["fingerprint"] != model.fingerprint and not allow_other_model:
        raise InputError(
            f"{path} was made for {made_for['name']}, whose weights are not those of this {model.name}. "
            "The shapes agree: pass --allow-other-model (allow_other_model=True) to use it all the same."
        )
    return about, array
