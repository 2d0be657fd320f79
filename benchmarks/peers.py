"""The two PyTorch peers. A variant overwrites some features of one site, in one layer, from a position on or at it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache

from jaxprobe.model.reference import Reference


class Variant(NamedTuple):
    site: str
    layer: int
    rows: slice
    columns: slice
    value: Any


class Peers:
    def __init__(self, reference: Reference, inputs: Mapping[str, Any], answers: Sequence[int]) -> None:
        self.reference, self.inputs, self.answers = reference, inputs, list(answers)
        entering = []
        with reference.hooked(("resid_pre", 0, entering.append)):
            reference.forward(inputs)
        self.embeddings = entering[0]
        with torch.inference_mode():
            cache = reference.model.get_decoder()(inputs_embeds=self.embeddings, use_cache=True).past_key_values
        self.cache = [(layer.keys, layer.values) for layer in cache.layers]

    def hook_loop(self, variants: Sequence[Variant]) -> np.ndarray:
        """One whole transformers pass for each variant."""
        margins = []
        for variant in variants:
            with self.reference.hooked(*self._hooks([variant], 0)):
                margins.append(self._margins(self.reference.forward(self.inputs).logits[:, -1]))
        return np.concatenate(margins)

    @torch.inference_mode()
    def tuned(self, variants: Sequence[Variant], batch_size: int) -> np.ndarray:
        """Vision cached, variants batched, the prefix from a KV cache, and logits for the last token only."""
        model, margins = self.reference.model, []
        for first in range(0, len(variants), batch_size):
            batch = variants[first : first + batch_size]
            start, cache = min(variant.rows.start for variant in batch), DynamicCache()
            for layer, stored in enumerate(self.cache if start else []):
                cache.update(*(part[:, :, :start].expand(len(batch), -1, -1, -1) for part in stored), layer)
            suffix = self.embeddings[:, start:].repeat(len(batch), 1, 1)
            with self.reference.hooked(*self._hooks(batch, start)):
                past = {"past_key_values": cache} if start else {}
                top = model.get_decoder()(inputs_embeds=suffix, use_cache=bool(start), **past).last_hidden_state
            margins.append(self._margins(model.lm_head(top[:, -1])))
        return np.concatenate(margins)

    def _margins(self, logits: torch.Tensor) -> np.ndarray:
        return (logits[:, self.answers[0]].float() - logits[:, self.answers[1]].float()).numpy()

    @staticmethod
    def _hooks(batch: Sequence[Variant], start: int) -> list[tuple[str, int, Any]]:
        def change(x: torch.Tensor, layer: int) -> torch.Tensor:
            for row, variant in enumerate(batch):
                if variant.layer == layer:
                    x[row, variant.rows.start - start : variant.rows.stop - start, variant.columns] = variant.value
            return x

        places = {(variant.site, variant.layer) for variant in batch}
        return [(site, layer, lambda x, layer=layer: change(x, layer)) for site, layer in places]
