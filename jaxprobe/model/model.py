"""The model: a pure function of parameters, a prompt, edits and a capture."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxprobe.devices.mesh import map_rows, replicate
from jaxprobe.errors import InputError
from jaxprobe.interventions.captures import Capture, Outputs, Recording, as_recordings
from jaxprobe.interventions.checks import check_after_prefix, check_edit, check_recording, fit_when_traced
from jaxprobe.interventions.edits import Edit, Edits, as_edits
from jaxprobe.interventions.sites import PROJECTOR_OUT, SITES, VISION
from jaxprobe.model.binding import batch_axes, bind, in_stack, stack_at
from jaxprobe.model.passes import Layers, Params, bind_decoder, only_row, prefix_cache
from jaxprobe.model.tower import encode_with
from jaxprobe.nn.config import DecoderConfig
from jaxprobe.nn.decoder import Network
from jaxprobe.nn.inputs import PADDING, Inputs, Prefix
from jaxprobe.nn.masks import first_changed
from jaxprobe.nn.vit import BlockConfig
from jaxprobe.prompts.prompt import AnyPrompt, Prompt
from jaxprobe.prompts.selectors import Selector, select
from jaxprobe.util.arrays import as_row, is_traced
from jaxprobe.util.display import display, table_html
from jaxprobe.util.lengths import length_bucket, suffix_bucket
from jaxprobe.util.text import brief, counted, short_repr


@dataclass(frozen=True)
class Model:
    """A model as a pure function of its parameters, a prompt, edits and a capture. `jp.load` returns one.

    It holds no weights and no state, and it is hashable, so it can be a static argument of `jit`.

    Attributes:
        network: The Flax Linen module, with the decoder and the vision tower.
        name: The checkpoint's hub id or folder name, followed by that of each merged adapter.
        revision: The checkpoint's commit on the hub, if that is known.
        fingerprint: A checksum of the weights as they were loaded. It is the same in float32 and bfloat16.
    """

    network: Network = field(repr=False)
    name: str = ""
    revision: str | None = None
    fingerprint: str = ""
    torch_layers: str = field(default="", repr=False)

    @property
    def config(self) -> DecoderConfig:
        """The decoder's sizes: `layers`, `heads`, `kv_heads`, `head_size`, `width`, `vocabulary` and `context`."""
        return self.network.decoder.config

    @property
    def vision_config(self) -> BlockConfig:
        """The vision tower's sizes: `layers`, `heads`, `head_size`, `width` and `mlp_width`."""
        if self.network.vision is None:
            raise InputError("This model reads only text, so it has no vision tower.")
        return self.network.vision.sizes

    @property
    def mesh(self) -> Mesh | None:
        """The devices, along the axes `data` and `model`. It is None on one device."""
        return self.config.runtime.mesh

    def __repr__(self) -> str:
        config, vision = self.config, self.network.vision
        tower = "" if vision is None else f"a vision tower of {counted(vision.sizes.layers, 'layer')}"
        heads = f"{counted(config.layers, 'layer')} with {counted(sum(config.head_counts), 'head')} in all"
        return short_repr(self, brief(self.name), heads, f"width {config.width}", tower)

    def _repr_html_(self) -> str:
        stacks: dict[str, Any] = {"decoder": self.config}
        if self.network.vision is not None:
            stacks["vision tower"] = self.vision_config
        names = ("layers", "heads", "kv_heads", "head_size", "width", "mlp_width", "vocabulary", "context")
        sizes = [(name, *(getattr(own, name, "") for own in stacks.values())) for name in names]
        sites = [("decoder", ", ".join(name for name, site in SITES.items() if site.stack == "decoder"))]
        if self.network.vision is not None:
            sites += [("vision tower", f"the same but logits, with {VISION} before each"), ("projector", PROJECTOR_OUT)]
        return display(f"Model {self.name}", table_html(("Size", *stacks), sizes), table_html(("Part", "Sites"), sites))

    def apply(self, params: Params, prompt: Prompt, edits: Edits = None, capture: Capture | None = None) -> Outputs:
        """Runs one forward pass, with edits and captures. It composes with `jit`, `vmap` and `grad`.

        Under your own `jit`, pass `params` as an argument. Weights that are closed over are compiled in as constants.

        Args:
            params: The model's parameters.
            prompt: A prompt or a batch. It may be encoded or prefilled.
            edits: An edit, or a list of edits that apply in order.
            capture: The activations to read.

        Returns:
            The scores of the prompt's answers, and the captured activations.

        Example:
            ```python
            ablated = jp.affine("z", 0, layers=1, heads=2)
            outputs = model.apply(params, prompt, ablated, jp.Capture(pattern=prompt.last))
            print(outputs.logprobs, outputs.pattern.shape)
            ```
        """
        edits, recordings = self.checked(prompt, edits, capture)
        check_after_prefix(prompt.inputs.prefix, edits, recordings)
        inputs, seen = encode_with(self.network, params, prompt, edits, recordings)
        outputs = _forward(self.config, params, inputs, in_stack(edits, "decoder"), in_stack(recordings, "decoder"))
        answers = () if prompt.host is None or prompt.is_batch else prompt.notes.answers
        return outputs.replace(captured=outputs.captured | seen).with_answers(answers)

    def encode(self, params: Params, prompt: AnyPrompt) -> AnyPrompt:
        """Runs a prompt's pictures through the vision tower, so that later passes need not.

        The tower's sites can then no longer be edited or captured, and asking for one is an error.

        Args:
            params: The model's parameters.
            prompt: A prompt or a batch. One without pictures, or one that is encoded already, is returned as it is.

        Returns:
            The prompt with image features in place of its pixels.

        Example:
            ```python
            encoded = model.encode(params, prompt)
            print(model.apply(params, encoded).logprobs)
            ```
        """
        if not prompt.inputs.pixels:
            return prompt
        self.checked(prompt, None, None)
        return replace(prompt, inputs=encode_with(self.network, params, prompt, (), ())[0])

    def prefill(self, params: Params, prompt: AnyPrompt, at: Selector = "text") -> AnyPrompt:
        """Encodes a prompt and fills the KV cache of its first tokens, so that later passes run only the rest.

        `apply` and `jp.generate` then run only the tokens from `at` on, also under `jit`, `vmap` and `grad`. They
        refuse an edit or a capture that reaches further back. The last prompt token is always run. Call this outside
        `jit`, and after `jp.batch`. Sweeps find their own prefix, so they need no prefilling.

        The prefix is a constant, made from these `params`. To change the weights, or to differentiate by them, use
        the prompt as it was.

        Args:
            params: The model's parameters.
            prompt: A prompt or a batch.
            at: A token group, its name, or a function that makes one from the prompt. The prefix ends before its first
                token or, where tokens attend both ways, before the first that can see it.

        Returns:
            The encoded prompt, with the unedited keys and values of the prefix.

        Example:
            ```python
            filled = model.prefill(params, prompt, at="last")
            print(jp.margin(model.apply(params, filled, jp.affine("z", 0, layers=1, at=filled.last))))
            ```
        """
        self.checked(prompt, None, None)
        group, config = select(prompt, at), self.config
        if is_traced(prompt.tokens, group):
            raise InputError("The length of a prefix must be known before tracing. Prefill outside jit and vmap.")
        self.checked(prompt, None, Capture(z=group), generating=True)
        inputs = self.encode(params, prompt).inputs.replace(prefix=None)
        mask, last, length = np.asarray(group.mask), np.asarray(inputs.scoring.reads)[..., 0], inputs.tokens.length
        first = np.where(mask.any(-1), np.minimum(mask.argmax(-1), last), last)
        end = np.asarray(first_changed(inputs.tokens, first), np.int32)
        if not end.any():
            return replace(prompt, inputs=inputs)
        remaining = np.sum(np.asarray(inputs.tokens.branch) != PADDING, -1) - end
        count = min(length, suffix_bucket(int(remaining.max()), config.runtime.platform))
        stored = min(length, length_bucket(max(1, length - count)))
        computed = max(stored, min(length, length_bucket(int(end.max())))) if config.two_way else stored  # whole blocks
        tokens, features = inputs.tokens, inputs.features
        if not prompt.is_batch:
            tokens, features = as_row((tokens, features))
        cache = prefix_cache(config, params, Layers(config, params), tokens, features, computed, stored)
        prefix = Prefix(cache if prompt.is_batch else only_row(cache), end, count)
        return replace(prompt, inputs=inputs.replace(prefix=prefix))

    def unembed(self, params: Params, resid: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
        """Applies the final norm and the unembedding to vectors of the residual stream, as the logit lens does.

        Args:
            params: The model's parameters.
            resid: The vectors, as `[..., width]`.

        Returns:
            Their logits, as `[..., vocabulary]`.

        Example:
            ```python
            seen = model.apply(params, prompt, capture=jp.Capture(resid_post=prompt.last))
            print(model.unembed(params, seen.resid_post).argmax(-1))
            ```
        """
        return _unembed(self.config, params, resid)

    def checked(
        self, prompt: Prompt, edits: Edits, capture: Capture | None, generating: bool = False
    ) -> tuple[tuple[Edit, ...], tuple[Recording, ...]]:
        if not isinstance(prompt, Prompt):
            raise InputError(f"Expected a prompt made by the processor, not {type(prompt).__name__}.")
        if prompt.inputs.pixels and self.network.vision is None:
            raise InputError("This prompt has an image, and this model reads only text.")

        def fitted(item: Any, check: Callable[..., None]) -> Any:
            sizes, tokens = stack_at(self.network, prompt, item.site)
            check(sizes, tokens, item := bind(item, sizes, prompt), generating)
            return item

        return (
            tuple(fitted(edit, check_edit) for edit in as_edits(edits)),
            tuple(fitted(recording, check_recording) for recording in as_recordings(capture)),
        )


@partial(jax.jit, static_argnums=0)
def _forward(
    config: DecoderConfig, params: Params, inputs: Inputs, edits: tuple[Edit, ...], recordings: tuple[Recording, ...]
) -> Outputs:
    def one(inputs: Inputs, edits: tuple[Edit, ...], recordings: tuple[Recording, ...]) -> Outputs:
        return bind_decoder(config, params)(inputs, edits, recordings)

    mesh = config.runtime.mesh
    run = one if inputs.tokens.ids.ndim == 1 else map_rows(mesh, one, (0, *batch_axes(edits, recordings)))
    valid = fit_when_traced(config, inputs.tokens, edits, recordings, inputs.prefix)
    return replicate(mesh, jax.tree.map(lambda array: jnp.where(valid, array, jnp.nan), run(inputs, edits, recordings)))


@partial(jax.jit, static_argnums=0)
def _unembed(config: DecoderConfig, params: Params, resid: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
    return replicate(config.runtime.mesh, bind_decoder(config, params).unembed(resid))
