"""The first layer and position that edits can change. All before them is reused."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxprobe.core.config import DecoderConfig
from jaxprobe.core.edits import Edit


class Reach(NamedTuple):
    layer: int
    position: int


def reach(config: DecoderConfig, edits: tuple[Edit, ...], defer_outputs: bool = False) -> Reach | None:
    """None if the edits change nothing. With `defer_outputs`, an edit of `resid_post` counts as the next layer's."""
    layers, positions = [], []
    for edit in edits:
        listed = np.arange(config.layers) if edit.layers is None else np.asarray(edit.layers)
        live = listed[np.broadcast_to(_live_slots(edit), listed.shape)]
        if len(live):
            deferred = defer_outputs and edit.site == "resid_post"
            layers.append(min(int(live.min()) + deferred, config.layers - 1))
            positions.append(0 if edit.at is None else int(np.argmax(edit.at.mask)))
    return Reach(min(layers), min(positions)) if layers else None


def _live_slots(edit: Edit) -> Bool[np.ndarray, " #slot"]:
    active = np.asarray(edit.active)
    if edit.kind != "affine":
        return active
    changes = np.zeros(1, bool)
    for values, neutral in ((edit.scale, 1), (edit.value, 0)):
        if values is not None:
            changes = changes | (np.asarray(values) != neutral).any((1, 2, 3))
    return active & changes
