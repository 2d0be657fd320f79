"""Path patching from head to head.

Activation patching changes all that follows a head. Path patching changes only what a few later heads, the receivers,
read from it straight through the residual stream, as their queries, keys or values. It finds the edges of a circuit,
where activation patching finds its nodes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Unpack, get_args

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int

from jaxprobe.devices.mesh import replicate
from jaxprobe.engine.context import Context
from jaxprobe.engine.unedited import unedited_outputs
from jaxprobe.engine.variants import numbered, vary
from jaxprobe.errors import InputError, unknown
from jaxprobe.interventions.captures import Capture
from jaxprobe.interventions.edits import replace
from jaxprobe.interventions.indices import Indices
from jaxprobe.interventions.metrics import MetricLike, margin
from jaxprobe.interventions.sites import SITES
from jaxprobe.model.model import Model, Params
from jaxprobe.model.passes import Layers
from jaxprobe.nn.config import DecoderConfig
from jaxprobe.nn.layer import heads_write, project
from jaxprobe.nn.ops import Weights
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.prompts.selectors import Selector
from jaxprobe.sweeps.alignment import align
from jaxprobe.sweeps.artifacts import Heads, as_cells
from jaxprobe.sweeps.descriptions import described
from jaxprobe.sweeps.effects import tokens_name, without_missing_heads
from jaxprobe.sweeps.means import activations
from jaxprobe.sweeps.patching import PatchDirection, both_runs, patch_result, source_and_target
from jaxprobe.sweeps.pending import Options, Pending, Prompts, over_prompts
from jaxprobe.sweeps.sweep import chosen_layers, grid, pending, single_valued
from jaxprobe.util.arrays import stack_rows

HeadInput = Literal["q", "k", "v"]
INPUTS = get_args(HeadInput)

Receiver = tuple[Weights, Float[Array, "token width"]]  # one head's projection, and the residual that it reads


def sweep_paths(
    model: Model,
    params: Params,
    clean: Prompts,
    corrupt: Prompts,
    receivers: Heads,
    metric: MetricLike = margin,
    *,
    site: HeadInput = "q",
    at: Selector = "all",
    direction: PatchDirection = "denoise",
    layers: Indices = None,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Runs path patching: patches each earlier head in turn, only along its direct path into the receivers.

    The receivers read the sender's patched output straight from the residual stream. No head or MLP in between sees
    the change, and all that follows the receivers is computed again.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        clean: The clean prompt, or a list of them, which gives the result a leading dimension `example`.
        corrupt: The corrupt prompt, as in `jp.sweep_patch`.
        receivers: The heads that read the change, as `(layer, head)` pairs or a `jp.HeadSet`.
        metric: What to measure. It must return one number.
        site: Whether the receivers' queries (`q`), keys (`k`) or values (`v`) read it. Under grouped-query attention,
            only the named query heads get the changed keys or values.
        at: The tokens to patch.
        direction: `denoise` writes the clean activations into the corrupt run, and `noise` does the reverse.
        layers: The senders' layers. By default, all of them. Only those below the last receiver are swept.
        **options: `cache`, `progress` and `noise_floor`, as described in `jp.sweep`. `fixed` is refused.

    Returns:
        A dataset like that of `jp.sweep_patch`, labelled by the sender's `[layer, head]`.

    Example:
        ```python
        result = jp.sweep_paths(model, params, prompt, corrupt, [(2, 1)], site="v")
        print(result.effect.to_pandas())
        ```
    """
    check_paths(site, has_fixed_edits=options.get("fixed") is not None)
    config, cells = model.config, as_cells(model.config, receivers, site)
    senders = [layer for layer in chosen_layers(model, layers) if layer < cells[:, 0].max()]
    if not senders:
        raise InputError("No layer to sweep lies below the receivers. Choose receivers in a later layer.")
    over: dict[str, Sequence[int]] = {"layer": senders, "head": range(SITES["z"].head_count(config))}
    exists, weights = SITES["z"].exists(config)[senders].reshape(-1, 1), Layers(config, params)
    active = exists & (cells[:, 0] > grid(over)["layer"][:, None])

    def start(context: Context, corrupt: Prompt) -> Pending:
        part = align(*source_and_target(context.prompt, corrupt, direction), at)
        source, target = both_runs(context, corrupt, direction)
        seen = unedited_outputs(target, Capture(z=True, resid_pre=True))
        changes = part.place(activations(source, "z")) - seen.z
        receiving = [_receiver(config, site, weights[n].weights, head, seen.resid_pre[n]) for n, head in cells]
        inputs = np.concatenate(
            [_received(config, site, weights[n].weights, seen.z[n], changes[n], receiving) for n in senders]
        )
        where: dict[str, Any] = {"layers": cells[:, 0], "heads": cells[:, 1:], "at": part.group}
        template = replace(site, inputs[0, :, None], per_query_head=SITES[site].has_kv_heads, **where)
        edits = vary(template.replace(active=active[0]), value=inputs, active=active)
        swept = pending(target, [numbered(edits)], metric, over)
        complete = patch_result(source, target, metric, direction)
        what = {"by": "path", "at": tokens_name(target.prompt, at), "site": site, "direction": direction}
        swept = swept.then(lambda own: described(complete(single_valued(own, "Path patching")), "patch", **what))
        return swept.then(partial(without_missing_heads, config=config))

    return over_prompts(model, params, start, options, clean, corrupt)


def check_paths(site: str, has_fixed_edits: bool) -> None:
    if site not in INPUTS:
        raise unknown("input of a head", site, INPUTS)
    if has_fixed_edits:
        raise InputError("Path patching reads unedited runs, so it takes no fixed edits and no frozen attention.")


@partial(jax.jit, static_argnums=(0, 1))
def _receiver(
    config: DecoderConfig, site: str, weights: Weights, head: Int[Array, ""], entering: Float[Array, "token width"]
) -> Receiver:
    row = head // (config.heads // len(weights[site]))
    own = {name: weights[name][row, None] for name in (site, f"{site}_bias") if name in weights}
    norms = {name: weights[name] for name in ("attention_norm", f"{site}_norm") if name in weights}
    return replicate(config.runtime.mesh, (own | norms, entering))


@partial(jax.jit, static_argnums=(0, 1))
def _received(
    config: DecoderConfig,
    site: str,
    sending: Weights,
    z: Float[Array, "sender token size"],
    changes: Float[Array, "sender token size"],
    receivers: list[Receiver],
) -> Float[Array, "sender receiver token size"]:
    """Each receiver's query, key or value, when one sender's change is added to the residual that it reads."""
    written, _ = heads_write(config, sending, z, changes)

    def one(receiver: Receiver) -> Float[Array, "sender token size"]:
        weights, resid = receiver
        return project(config, weights, site, resid + written)[..., 0, :]

    return replicate(config.runtime.mesh, jax.lax.map(one, stack_rows(receivers)).swapaxes(0, 1))
