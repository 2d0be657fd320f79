"""Finding a picture's tokens in an array over positions, or in a sweep's labelled result."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxprobe.errors import InputError
from jaxprobe.prompts.geometry import Geometry

if TYPE_CHECKING:
    import xarray as xr

TOKEN_DIMS = ("position", "cell")
_DRAWN = ("top_probability", "effect")  # of a whole dataset, the first of these that runs over tokens
_OF_THE_LENS = ("top_probability", "logprob", "margin")  # levels, which do not add up over tiles and thumbnail
_ROW_SUM_ERROR = 0.01


@dataclass(frozen=True)
class Tokens:
    """Where one picture's tokens, or its patches in the tower, stand in a prompt."""

    geometry: Geometry
    positions: Int[np.ndarray, " token"]
    length: int  # of the prompt, or of all the tower's positions
    cells: Int[np.ndarray, " position"] | None  # each position's number among the image tokens, or -1; not for patches


@dataclass(frozen=True)
class TokenValues:
    """A row of values for each panel. Tokens without one have no rectangle in `geometry`."""

    geometry: Geometry
    view: str
    values: Float[np.ndarray, "panel token"]
    titles: Sequence[str]
    name: str
    signed: bool
    words: Shaped[np.ndarray, "panel token"] | None = None
    share: float | None = None  # if the values are attention, their sum

    @property
    def shown(self) -> Bool[np.ndarray, " token"]:
        return self.geometry.in_view(self.view)


def labelled_array(result: Any) -> "xr.DataArray | None":
    """The variable that runs over tokens, with any words as its coordinate `word`. None for a plain array."""
    import xarray as xr  # here, so that making prompts goes without it

    if isinstance(result, xr.DataArray):
        return result if set(TOKEN_DIMS) & set(result.dims) else None
    if not isinstance(result, xr.Dataset):
        return None
    for name in _DRAWN:
        if name in result and set(TOKEN_DIMS) & set(result[name].dims):
            words = {"word": result.top_token} if name == "top_probability" and "top_token" in result else {}
            return result[name].assign_coords(words)
    raise InputError(
        f"This result has no effect or lens by position or by cell. It holds {', '.join(map(str, result))}. "
        "Pass one variable, or draw it with jp.plot."
    )


def is_renumbered(array: "xr.DataArray", dim: Hashable) -> bool:
    """Whether this is a sweep's axis of tokens that lost its labels, because they differed between the examples."""
    is_of_sweep = "description" in array.attrs or "metric" in array.attrs
    return is_of_sweep and dim in TOKEN_DIMS and dim not in array.coords


def from_plain(values: Any, tokens: Tokens, view: str) -> TokenValues:
    """Leading axes are averaged."""
    try:
        array = np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        hint = "Pass one array of it, such as `pattern`." if hasattr(values, "pattern") else "Pass numbers."
        raise InputError(f"Cannot draw this {type(values).__name__} over the picture. {hint}") from error
    if array.shape[-1:] <= (tokens.positions[-1],) or (tokens.cells is None and array.shape[-1] != tokens.length):
        whose = "tower" if tokens.cells is None else "prompt"
        raise InputError(f"Expected a last axis over the {whose}'s {tokens.length} positions: {array.shape}.")
    rows = array.reshape(-1, array.shape[-1])
    own, signed = rows.mean(0)[tokens.positions], bool((rows < 0).any())
    if not signed and np.allclose(rows.sum(-1), 1, atol=_ROW_SUM_ERROR):
        return TokenValues(tokens.geometry, view, own[None], [""], "attention", False, share=float(own.sum()))
    return TokenValues(tokens.geometry, view, own[None], [""], "value", signed)


def from_labelled(array: "xr.DataArray", tokens: Tokens, view: str) -> TokenValues:
    """A panel for each cell of the other dimensions."""
    if array.dtype.kind not in "fiub":
        raise InputError(f"{array.name} is text. To draw the lens's words, pass its whole result to prompt.show.")
    dim = next(own for own in TOKEN_DIMS if own in array.dims)
    array = array.transpose(..., dim)
    is_short = dim == "position" and dim not in array.coords and array.sizes[dim] <= tokens.positions[-1]
    if is_short or is_renumbered(array, dim):
        raise InputError("These values do not say which positions they belong to. Sweep this prompt by itself.")
    if tokens.cells is not None:
        check_is_of_prompt(array, tokens.cells)
    column_of = {label: column for column, label in enumerate(array[dim].values.tolist())}
    wanted = tokens.positions if dim == "position" or tokens.cells is None else tokens.cells[tokens.positions]
    columns = np.array([column_of.get(own, -1) for own in wanted.tolist()])
    known = columns >= 0
    if not (known & tokens.geometry.in_view(view)).any():
        raise InputError("These values are for no token of this picture. Compute them with at='image', or use jp.plot.")

    geometry = replace(tokens.geometry, rectangles=np.where(known[:, None], tokens.geometry.rectangles, np.nan))
    if view == "all" and array.name in _OF_THE_LENS:
        view = "tiles" if geometry.in_view("tiles").any() else "thumbnail"
    steps = itertools.product(*([f"{own} {label}" for label in array[own].values] for own in array.dims[:-1]))
    fixed = [f"layer {array['layer'].item()}"] if "layer" in array.coords and array["layer"].ndim == 0 else []

    def by_token(own: "xr.DataArray") -> np.ndarray:
        return own.transpose(*array.dims).values.reshape(-1, array.sizes[dim])[:, columns]

    return TokenValues(
        geometry,
        view,
        by_token(array).astype(np.float32),
        [", ".join([*fixed, *step]) for step in steps],
        "probability"
        if array.name == "top_probability"
        else str(array.attrs.get("long_name") or array.name or "value"),
        bool(array.attrs.get("signed", True)),
        by_token(array.word) if "word" in array.coords else None,
    )


def check_is_of_prompt(array: "xr.DataArray", cells: Int[np.ndarray, " position"]) -> None:
    """As far as the labels tell. The result's image tokens, which all read the same, must be just this prompt's."""
    fits = "cell" not in array.dims or array.cell.max() <= cells.max()
    if "position" in array.coords and "token" in array.coords and array.token.dims == ("position",):
        places, texts = array.position.values, array.token.values
        fits = places.max() < len(cells)
        if fits and (is_image := cells[places] >= 0).any():
            fits = np.array_equal(texts == texts[is_image][0], is_image)
    if not fits:
        raise InputError("This result comes from another prompt, whose tokens lie elsewhere. Use the one it came from.")
