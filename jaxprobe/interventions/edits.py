"""Edits: what to change in a forward pass.

Values are laid out like captures, `[layer, head, token, feature]` at the sites that have heads and
`[layer, token, feature]` at the others, and broadcast from the right. The layer and head axes run over the listed
layers and heads; the token axis runs over the group's tokens, or over all positions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import struct
from jaxtyping import Bool, Float

from jaxprobe.errors import InputError
from jaxprobe.interventions import operations
from jaxprobe.interventions.groups import Group, Where, as_group, group_summary, is_group
from jaxprobe.interventions.indices import Indices, as_indices, listed_indices
from jaxprobe.interventions.operations import Operation
from jaxprobe.interventions.sites import SITES, SiteName, TowerName, check_units, editable_site, in_tower
from jaxprobe.util.arrays import AnyArray, as_array
from jaxprobe.util.text import name_of, short_repr

Value = Float[AnyArray, "*batch #slot #head #token #feature"]


class Edit(struct.PyTreeNode):
    """An intervention: one change to the activations at one site.

    Make one with `jp.edit`, `jp.affine`, `jp.replace`, `jp.project_out`, `jp.block`, `jp.mask_heads` or `jp.steer`.
    Wherever an edit is taken, a list of edits is taken too, and they apply in order at each site. An edit whose token
    groups are given by name, as in `at="last"`, fits any prompt.

    An edit is a pytree whose values and indices are traced, so a new layer, head, strength or token group compiles
    nothing. A bad index or shape raises `jp.InputError`. Under your own `jit` it cannot raise, so there an index out of
    range, or a group or value that does not fit the prompt, makes every output NaN.

    Attributes:
        site: The name of the site that is edited.
    """

    site: SiteName = struct.field(pytree_node=False)
    operation: Operation = struct.field(pytree_node=False)
    per_query_head: bool = struct.field(pytree_node=False)
    # Until `model.checked` has bound the edit, indices may be `Sliced` and groups may be `Named`.
    layers: Any  # [slot], or None for all
    units: Any  # the heads or the neurons, [#slot, unit], or None for all
    active: Bool[AnyArray, " #slot"]  # lets edits of one shape cover fewer slots, or none
    at: Any
    keys: Any
    args: dict[str, Value]  # for the operation, by name
    extras: tuple[Any, ...] = ()  # for a user's function, as they were given

    def with_args(self, **args: Value) -> Edit:
        return self.replace(args=self.args | args)

    @property
    def groups(self) -> list[Group]:
        return [node for node in jax.tree.leaves((self.at, self.keys, self.extras), is_group) if is_group(node)]

    def map_groups(self, function: Callable[[Any], Any]) -> Edit:
        parts = self.at, self.keys, self.extras
        at, keys, extras = jax.tree.map(lambda own: function(own) if is_group(own) else own, parts, is_leaf=is_group)
        return self.replace(at=at, keys=keys, extras=extras)

    def __repr__(self) -> str:
        units = {"neurons" if SITES[self.site].has_neurons else "heads": listed_indices(self.units)}
        groups = {"at": group_summary(self.at), "keys": group_summary(self.keys)}
        where = [f"{name}={own}" for name, own in groups.items() if own]
        layers = "all" if self.layers is None else listed_indices(self.layers)
        return short_repr(self, f"{name_of(self.operation.function)} of {self.site}", *where, layers=layers, **units)


Edits = Edit | Sequence["Edits"] | None


def as_edits(edits: Edits) -> tuple[Edit, ...]:
    if edits is None:
        return ()
    if isinstance(edits, Edit):
        return (edits,)
    if not isinstance(edits, list | tuple):
        raise InputError(f"Expected an edit or a list of edits, not {type(edits).__name__}. See jp.mask_heads.")
    return tuple(edit for item in edits for edit in as_edits(item))


def edit(
    site: SiteName,
    fn: Callable[..., Any],
    *args: Any,
    layers: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    at: Where | None = None,
    per_query_head: bool = False,
) -> Edit:
    """Applies a function of your own to the activations at a site.

    The function is compiled once, with any global variables as they were then. So define it once, and pass whatever
    varies in `args`. It is not run at layers that the edit does not name.

    At `attn_scores` and `pattern`, it gets one query's row, by position. The row's length depends on the padding, and
    the keys that the query cannot see hold a score of -1e30 and a weight of 0. They stay hidden whatever it returns.

    Args:
        site: The site to edit.
        fn: Called as `fn(x, *args)` with one token's vector, or one head's at a site with heads. It is written with
            `jax.numpy`, and returns a vector of the same shape.
        *args: Numbers, arrays or pytrees of them. They are traced, so a new value compiles nothing. At a map, a
            token group or its name arrives as a Boolean mask of those of its keys that the query can see.
        layers: A layer, a list or a slice, from 0 or from -1 at the top. The default is every layer.
        heads: A head, one list of heads for all listed layers, or a list for each layer. The default is every head.
        neurons: At `mlp_hidden`, the neurons, given like `heads`. The vector then holds only these, in their order.
        at: The tokens to edit. The default is every token.
        per_query_head: At `k` and `v`, whether each query head gets its own copy to edit. Otherwise `heads` counts
            the key-value heads.

    Returns:
        The edit.

    Example:
        ```python
        def clamp(x, limit):
            return jnp.clip(x, -limit, limit)


        clamped = jp.edit("mlp_hidden", clamp, 0.5, layers=slice(-2, None), at="text")
        print(jp.generate(model, params, prompt, clamped, max_new_tokens=4).text)
        ```
    """
    if not callable(fn):
        raise InputError(f"An edit's second argument is a function of (x, *args), not {type(fn).__name__}.")
    record = editable_site(site)

    def as_extra(value: Any) -> Any:
        if not isinstance(value, Group | str):
            if (array := as_array(value)).dtype.kind in "OSU":
                raise InputError(f"A function's args are numbers, arrays and token groups, not {type(value).__name__}.")
            return array
        if not record.is_map:
            raise InputError(f"A token group in `args` is a mask over keys, and {site} has none. Use at=.")
        return as_group(value, "args", record.stack == "vision")

    made = _edit(site, Operation(fn, per_vector=True), layers, heads, neurons, at, None, per_query_head)
    return made.replace(extras=jax.tree.map(as_extra, args, is_leaf=is_group))


def affine(
    site: SiteName,
    scale: Any = None,
    shift: Any = None,
    *,
    layers: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    at: Where | None = None,
    keys: Where | None = None,
    per_query_head: bool = False,
) -> Edit:
    """Scales and shifts the activations at a site: `x * scale + shift`. A scale of 0 is a zero ablation.

    The scale and the shift are laid out like captures, as `[layer, head, token, feature]` at a site with heads and as
    `[layer, token, feature]` at the others, and they broadcast from the right. Their layer and head axes run over the
    listed layers and heads, and their token axis over the tokens of `at` or over all positions.

    Args:
        site: The site to edit.
        scale: A number or an array to multiply by.
        shift: A number or an array to add afterwards. At least one of `scale` and `shift` is needed.
        layers: A layer, a list or a slice, from 0 or from -1 at the top. The default is every layer.
        heads: A head, one list of heads for all listed layers, or a list for each layer. The default is every head.
        neurons: At `mlp_hidden`, the neurons, given like `heads`. They are then the site's only features.
        at: The tokens to edit. The default is every token.
        keys: At `attn_scores` and `pattern`, the key tokens to edit. The default is every key.
        per_query_head: At `k` and `v`, whether each query head gets its own copy to edit. Otherwise `heads` counts
            the key-value heads.

    Returns:
        The edit.

    Example:
        ```python
        halved = jp.affine("mlp_out", scale=0.5, layers=[1, 2], at=prompt.last)
        print(jp.margin(model.apply(params, prompt, halved)))
        ```
    """
    if scale is None and shift is None:
        raise InputError("An affine edit needs a scale, a shift or both.")
    return _edit(site, operations.AFFINE, layers, heads, neurons, at, keys, per_query_head, scale=scale, shift=shift)


def replace(
    site: SiteName,
    value: Any,
    *,
    layers: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    at: Where | None = None,
    keys: Where | None = None,
    per_query_head: bool = False,
) -> Edit:
    """Overwrites the activations at a site. With a capture from another prompt, this is activation patching.

    Args:
        site: The site to edit.
        value: The new activations, laid out like a capture of the same layers, heads and tokens. It broadcasts from
            the right.
        layers: A layer, a list or a slice, from 0 or from -1 at the top. The default is every layer.
        heads: A head, one list of heads for all listed layers, or a list for each layer. The default is every head.
        neurons: At `mlp_hidden`, the neurons, given like `heads`. They are then the site's only features.
        at: The tokens to edit. The default is every token.
        keys: At `attn_scores` and `pattern`, the key tokens to edit. The default is every key.
        per_query_head: At `k` and `v`, whether each query head gets its own copy to edit. Otherwise `heads` counts
            the key-value heads.

    Returns:
        The edit.

    Example:
        ```python
        theirs = model.apply(params, corrupt, capture=jp.Capture(resid_pre=corrupt.image, layers=1))
        patch = jp.replace("resid_pre", theirs.resid_pre, layers=1, at=prompt.image)
        print(jp.margin(model.apply(params, prompt, patch)))
        ```
    """
    if value is None:
        raise InputError("A replace edit needs a value.")
    return _edit(site, operations.REPLACE, layers, heads, neurons, at, keys, per_query_head, value=value)


def block(
    at: Where | None, keys: Where, *, layers: Indices = None, heads: Indices = None, tower: TowerName = "decoder"
) -> Edit:
    """Stops one group of tokens from attending to another, which is known as attention knockout.

    The remaining attention weights are renormalised. A query whose keys are all blocked gives zeros.

    Args:
        at: The query tokens, or None for every token.
        keys: The tokens that they may no longer attend to.
        layers: A layer, a list or a slice, from 0 or from -1 at the top. The default is every layer.
        heads: A head, one list of heads for all listed layers, or a list for each layer. The default is every head.
        tower: Whether the attention is the `decoder`'s or the `vision` tower's.

    Returns:
        The edit.

    Example:
        ```python
        blind = jp.block(prompt.last, prompt.image, layers=[1, 2])
        print(jp.margin(model.apply(params, prompt, blind)))
        ```
    """
    return _edit(in_tower("attn_scores", tower), operations.BLOCK, layers, heads, None, at, keys)


def project_out(
    site: SiteName,
    direction: Any,
    *,
    layers: Indices = None,
    heads: Indices = None,
    neurons: Indices = None,
    at: Where | None = None,
    per_query_head: bool = False,
) -> Edit:
    """Removes the component of the activations along a direction, which is known as directional ablation.

    Args:
        site: The site to edit. It may be any but `attn_scores` and `pattern`.
        direction: A vector of the site's features, which need not have unit length. Leading axes, laid out like those
            of a capture, give each layer, head or token its own.
        layers: A layer, a list or a slice, from 0 or from -1 at the top. The default is every layer.
        heads: A head, one list of heads for all listed layers, or a list for each layer. The default is every head.
        neurons: At `mlp_hidden`, the neurons, given like `heads`. They are then the site's only features.
        at: The tokens to edit. The default is every token.
        per_query_head: At `k` and `v`, whether each query head gets its own copy to edit. Otherwise `heads` counts
            the key-value heads.

    Returns:
        The edit.

    Example:
        ```python
        removed = jp.project_out("resid_post", np.ones(model.config.width), layers=1, at=prompt.text)
        print(jp.margin(model.apply(params, prompt, removed)))
        ```
    """
    if editable_site(site).is_map or direction is None:
        raise InputError("Projecting out needs a direction, at a site other than attn_scores and pattern.")
    return _edit(site, operations.PROJECT_OUT, layers, heads, neurons, at, None, per_query_head, direction=direction)


def mask_heads(mask: Float[AnyArray, "layer head"], at: Where | None = None) -> Edit:
    """Ablates or scales attention heads, by multiplying each head's output `z` by its entry in a mask.

    Args:
        mask: One number for each head, as `[layer, head]`. An entry of 1 keeps the head, and 0 ablates it.
        at: The tokens to edit. The default is every token.

    Returns:
        The edit.

    Example:
        ```python
        mask = np.ones((model.config.layers, max(model.config.head_counts)))
        mask[2, 1] = 0
        print(jp.margin(model.apply(params, prompt, jp.mask_heads(mask, at=prompt.text))))
        ```
    """
    mask = as_array(mask, np.float32)
    if mask.ndim != 2:
        raise InputError(f"A head mask has shape [layers, heads], not {mask.shape}. Use jax.vmap for several masks.")
    return affine("z", scale=mask[:, :, None, None], at=at)


def steer(
    direction: Float[AnyArray, "*layer width"],
    layer: Indices,
    strength: Any = 1.0,
    *,
    site: SiteName = "resid_post",
    at: Where | None = None,
) -> Edit:
    """Adds a steering vector, `strength * direction`, to the activations. The direction is not normalised.

    Args:
        direction: One vector `[width]` for all listed layers, or one for each as `[layer, width]`.
        layer: A layer, a list or a slice, from 0 or from -1 at the top.
        strength: The multiple of the direction that is added.
        site: The site to edit. It must be one without heads.
        at: The tokens to edit. The default is every token.

    Returns:
        The edit.

    Example:
        ```python
        push = jp.steer(np.ones(model.config.width), layer=1, strength=0.5, at=prompt.reply)
        print(jp.generate(model, params, prompt, push, max_new_tokens=4).text)
        ```
    """
    direction = as_array(direction, np.float32)
    if direction.ndim not in (1, 2) or editable_site(site).has_heads:
        raise InputError(
            "Steering takes a direction [width] or [layer, width], at a site without heads. See jp.affine."
        )
    return affine(site, shift=direction[..., None, :] * strength, layers=layer, at=at)


def _edit(
    site: SiteName,
    operation: Operation,
    layers: Indices,
    heads: Indices,
    neurons: Indices,
    at: Where | None,
    keys: Where | None,
    per_query_head: bool = False,
    **args: Any,
) -> Edit:
    record = editable_site(site)
    check_units([record], heads, neurons)
    if keys is not None and not record.is_map:
        raise InputError(f"`keys` applies to attn_scores and pattern, not to {site}.")
    if per_query_head and not record.has_kv_heads:
        raise InputError(f"`per_query_head` applies to k and v, not to {site}.")
    return Edit(
        site=site,
        operation=operation,
        per_query_head=per_query_head,
        layers=as_indices(layers, "layers"),
        units=as_indices(neurons, "neurons", rank=2) if record.has_neurons else as_indices(heads, "heads", rank=2),
        active=np.ones(1, bool),
        at=as_group(at, "at", record.stack == "vision"),
        keys=as_group(keys, "keys", record.stack == "vision"),
        args={name: _as_value(value, site) for name, value in args.items() if value is not None},
    )


def _as_value(value: Any, site: SiteName) -> Value:
    array = as_array(value, np.float32)
    rank = 4 if SITES[site].has_heads else 3
    if array.ndim > rank + 1:
        raise InputError(f"A value for {site} has at most {rank} axes and one for a batch, not shape {array.shape}.")
    array = array.reshape((1,) * (rank - array.ndim) + array.shape)
    return array if SITES[site].has_heads else array[..., None, :, :]
