"""Batches of prompts of unequal length."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxprobe.core.errors import InputError
from jaxprobe.core.inputs import Inputs
from jaxprobe.prompts.packing import pad_scoring, pad_tokens
from jaxprobe.prompts.prompt import Prompt


def batch(prompts: Sequence[Prompt]) -> Prompt:
    """One prompt with a leading axis, padded on the right. A picture that several rows show is encoded once."""
    if not prompts or not all(isinstance(prompt, Prompt) and not prompt.is_batch for prompt in prompts):
        raise InputError("A batch is made from a non-empty list of single prompts.")
    if any(prompt.inputs.features is not None for prompt in prompts):
        raise InputError("Batch the prompts first, then encode the batch.")
    scorings = [prompt.inputs.scoring for prompt in prompts]
    if len({len(scoring.rows) for scoring in scorings}) > 1:
        raise InputError("The prompts of a batch need the same number of answers.")
    length = max(prompt.tokens.length for prompt in prompts)
    reads, steps = max(len(each.reads) for each in scorings), max(each.rows.shape[1] for each in scorings)

    pixels: list[Any] = []
    first_slot: dict[tuple[str, bytes], int] = {}
    features = 0
    rows = []
    for prompt in prompts:
        slots = np.full(length, -1, np.int32)
        for placed in prompt.notes.images:
            key = placed.key
            if key not in first_slot:
                first_slot[key] = features
                features += len(placed.positions)
                pixels.append(placed.layout.pixels)
            slots[placed.positions] = first_slot[key] + np.arange(len(placed.positions))
        tokens = pad_tokens(prompt.tokens, length).replace(image_slot=slots)
        rows.append((tokens, pad_scoring(prompt.inputs.scoring, reads, steps)))
    tokens, scoring = jax.tree.map(lambda *arrays: np.stack(arrays), *rows)
    return Prompt(Inputs(tokens, scoring, tuple(pixels)), tuple(prompt.notes for prompt in prompts))
