"""How much of a bfloat16 sweep's effects is rounding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprobe.model.model import Params
from jaxprobe.nn.decoder import Decoder
from jaxprobe.sweeps.engine import Prepared, Variant, prepare

CELLS = 8


def is_rounded(params: Params) -> bool:
    return params["params"]["decoder"]["layers"]["q"].dtype == jnp.bfloat16


def measure_noise(prepared: Prepared, variants: Sequence[Variant], effects: Any) -> float:
    """The largest error, against float32 arithmetic in the decoder, over the strongest cells and evenly spread ones."""
    table = _table(effects)
    strongest = np.argsort(-np.abs(table).max(1), kind="stable")[: CELLS // 2]
    cells = np.union1d(strongest, np.linspace(0, len(table) - 1, CELLS // 2).astype(int))
    model = prepared.model
    widened = replace(model, network=model.network.clone(decoder=Decoder(replace(model.config, widened=True))))
    chosen = [variants[cell] for cell in cells]
    _, exact = prepare(widened, prepared.params, prepared.encoded, chosen, prepared.metric, prepared.fixed).run()
    return float(np.abs(_table(exact) - table[cells]).max())


def _table(effects: Any) -> np.ndarray:
    return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(effects)], 1)
