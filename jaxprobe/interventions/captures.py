"""Captures, which say what to read from a forward pass, and the outputs that hold the result."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from jaxprobe.errors import InputError, unknown
from jaxprobe.interventions.groups import Group, Where, as_group, group_summary
from jaxprobe.interventions.indices import Indices, as_indices, listed_indices
from jaxprobe.interventions.sites import LOGITS, PROJECTOR_OUT, SITES, check_units
from jaxprobe.util.arrays import AnyArray, is_known
from jaxprobe.util.display import display, table_html
from jaxprobe.util.text import brief, short_repr

_ANSWERS_IN_REPR = 4


class Recording(struct.PyTreeNode):
    """The part of one site that is read. None stands for all layers, units or positions."""

    site: str = struct.field(pytree_node=False)
    # Until `model.checked` has bound the recording, indices may be `Sliced`, and `at` may be `Named`.
    layers: Any = None  # [layer]
    units: Any = None  # the heads or the neurons, [unit]
    at: Any = None
    positions: Int[AnyArray, "*batch slot"] | None = None
    per_query_head: bool = struct.field(pytree_node=False, default=False)

    def reading(self, at: Any) -> Recording:
        return self.replace(at=at, positions=at.positions if isinstance(at, Group) else None)

    def __repr__(self) -> str:
        unit = "neurons" if SITES[self.site].has_neurons else "heads"
        chosen = {"layers": listed_indices(self.layers), unit: listed_indices(self.units)}
        parts = [f"{name} {brief(own)}" for name, own in chosen.items() if own is not None]
        return f"{self.site} at {', '.join([group_summary(self.at) or 'every token', *parts])}"


@jax.tree_util.register_pytree_node_class
class Capture:
    """The activations to read from a forward pass.

    The results list layers, heads and tokens in the order asked for, and show the values after any edits. Memory
    follows what is asked for, because attention rows are recomputed from the queries and keys. Make a capture outside
    `jit` and `vmap`, since its size must be known before tracing.

    Args:
        layers: A layer, a list or a slice, from 0 or from -1 at the top. The default is every layer.
        heads: A head or a list of heads, for the sites that have heads. The default is every head.
        neurons: A neuron or a list of neurons, for `mlp_hidden`. The default is every neuron.
        per_query_head: At `k` and `v`, whether to read a copy for each query head. Otherwise `heads` counts the
            key-value heads.
        **sites: The name of each site, or `logits`, with the token group to read or that group's name. `True` reads
            every position, and gives zeros at the padding.

    Example:
        ```python
        seen = model.apply(params, prompt, capture=jp.Capture(pattern=prompt.last, z=True, layers=[1, 2]))
        print(seen.pattern.shape, seen.z.shape)
        ```
    """

    recordings: tuple[Recording, ...]

    def __init__(
        self,
        *,
        layers: Indices = None,
        heads: Indices = None,
        neurons: Indices = None,
        per_query_head: bool = False,
        **sites: Where | bool,
    ) -> None:
        indices = as_indices(layers, "layers"), as_indices(heads, "heads"), as_indices(neurons, "neurons")
        self.recordings = tuple(
            _recording(site, at, *indices, per_query_head) for site, at in sites.items() if at is not False
        )
        check_units([SITES[recording.site] for recording in self.recordings], heads, neurons)

    def __or__(self, other: Capture) -> Capture:
        """Joins two captures, so that different sites can be read at different layers or heads.

        Args:
            other: A capture of other sites.

        Returns:
            A capture of the sites of both.

        Example:
            ```python
            capture = jp.Capture(pattern=prompt.last, layers=2) | jp.Capture(resid_post=prompt.image, layers=0)
            print(model.apply(params, prompt, capture=capture).resid_post.shape)
            ```
        """
        mine, theirs = ({recording.site for recording in own.recordings} for own in (self, other))
        if twice := mine & theirs:
            raise InputError(f"Both captures read {', '.join(sorted(twice))}. Name each site once.")
        return Capture.tree_unflatten(None, self.recordings + other.recordings)

    def tree_flatten(self) -> tuple[tuple[Recording, ...], None]:
        return self.recordings, None

    @classmethod
    def tree_unflatten(cls, _: None, recordings: Any) -> Capture:
        capture = cls()
        capture.recordings = tuple(recordings)
        return capture

    def __repr__(self) -> str:
        return short_repr(self, "; ".join(map(repr, self.recordings)))


def as_recordings(capture: Capture | None) -> tuple[Recording, ...]:
    if capture is not None and not isinstance(capture, Capture):
        raise InputError(f"`capture` takes a jp.Capture, not {type(capture).__name__}.")
    return () if capture is None else capture.recordings


def _recording(site: str, at: Where | bool, layers: Any, heads: Any, neurons: Any, per_query_head: bool) -> Recording:
    if site not in SITES:
        raise unknown("site", site, SITES)
    record = SITES[site]
    recording = Recording(
        site,
        None if site in (LOGITS, PROJECTOR_OUT) else layers,
        heads if record.has_heads else neurons if record.has_neurons else None,
        per_query_head=per_query_head,
    )
    return recording if at is True else recording.reading(as_group(at, site, record.stack == "vision"))


class Captured(struct.PyTreeNode):
    """Captured activations, each under the name of its site. A site that was not captured raises `AttributeError`.

    The key axis of an attention map has the padded prompt's length, except after generation. In a batch, rows with
    fewer tokens in the group end in zeros; but if one row's group fills the padded length, every row is laid out by
    position.

    A recurrent layer has only `z` among the sites with heads. In a capture of all layers, it has NaN at the others. At
    `z`, the heads and features that a layer lacks are zeros.

    Attributes:
        resid_pre: The residual stream before each layer, as `[layer, token, width]`.
        q: The queries, after any QK-norm and before rope, as `[layer, head, token, feature]`.
        k: The keys, after any QK-norm and before rope, as `[layer, key-value head, token, feature]`.
        v: The values, as `[layer, key-value head, token, feature]`.
        attn_scores: The scaled scores before the softmax, as `[layer, head, query, key]`. Masked entries are `-inf`.
        pattern: The attention weights after the softmax, as `[layer, head, query, key]`.
        z: Each head's output before the output projection, as `[layer, head, token, feature]`.
        attn_out: What attention adds to the residual stream, as `[layer, token, width]`.
        resid_mid: The residual stream after attention, as `[layer, token, width]`.
        mlp_in: What the MLP reads, after its norm, as `[layer, token, width]`.
        mlp_hidden: The neurons, after the activation and the gate, as `[layer, token, neuron]`.
        mlp_out: What the MLP adds to the residual stream, as `[layer, token, width]`.
        resid_post: The residual stream after each layer, as `[layer, token, width]`. The top one precedes the final
            norm.
        vision_z: `z` in the vision tower, with patches as its tokens. Every site above has such a twin.
        projector_out: The pictures' features as the decoder gets them, as `[1, token, width]`. Other tokens have zeros.
            Qwen3-VL has a further row for each layer after which it adds more features.
        logits: The logits at the chosen tokens, as `[token, vocabulary]`.
    """

    captured: dict[str, Array]

    if TYPE_CHECKING:  # named one by one, so that editors offer them and a misspelt site is an error
        resid_pre: ClassVar[Array]
        q: ClassVar[Array]
        k: ClassVar[Array]
        v: ClassVar[Array]
        attn_scores: ClassVar[Array]
        pattern: ClassVar[Array]
        z: ClassVar[Array]
        attn_out: ClassVar[Array]
        resid_mid: ClassVar[Array]
        mlp_in: ClassVar[Array]
        mlp_hidden: ClassVar[Array]
        mlp_out: ClassVar[Array]
        resid_post: ClassVar[Array]
        vision_resid_pre: ClassVar[Array]
        vision_q: ClassVar[Array]
        vision_k: ClassVar[Array]
        vision_v: ClassVar[Array]
        vision_attn_scores: ClassVar[Array]
        vision_pattern: ClassVar[Array]
        vision_z: ClassVar[Array]
        vision_attn_out: ClassVar[Array]
        vision_resid_mid: ClassVar[Array]
        vision_mlp_in: ClassVar[Array]
        vision_mlp_hidden: ClassVar[Array]
        vision_mlp_out: ClassVar[Array]
        vision_resid_post: ClassVar[Array]
        projector_out: ClassVar[Array]
        logits: ClassVar[Array]
    else:

        def __getattr__(self, name: str) -> Array:
            if name not in SITES:
                raise AttributeError(name)
            if name not in self.captured:
                raise AttributeError(f"{name} was not captured. Pass capture=jp.Capture({name}=...).")
            return self.captured[name]

    def __repr__(self) -> str:
        return short_repr(self, **self.captured)


class Outputs(Captured):
    """The result of a forward pass: the scores of the answers, and each captured site as in `Captured`.

    Every array is float32, whatever the dtype of the weights. For a batch, each has a leading axis of rows.

    Attributes:
        next_logits: The logits of the token that follows the prompt, as `[vocabulary]`.
        token_logits: The logit of each answer token, as `[answer, step]`. It is 0 past an answer's end.
        token_logprobs: The log-probability of each answer token, laid out in the same way.

    Example:
        ```python
        outputs = model.apply(params, prompt, capture=jp.Capture(resid_post=prompt.last))
        print(outputs.logprobs, outputs.resid_post.shape)
        ```
    """

    next_logits: Float[Array, "*batch vocabulary"]
    token_logits: Float[Array, "*batch answer step"]
    token_logprobs: Float[Array, "*batch answer step"]
    _answers: ClassVar[tuple[str, ...]] = ()  # set on the host alone: as a field, new answers would compile anew

    @property
    def logprobs(self) -> Float[Array, "*batch answer"]:
        """The log-probability of each whole answer, as `[answer]`."""
        return self.token_logprobs.sum(-1)

    def with_answers(self, answers: tuple[str, ...]) -> Outputs:
        object.__setattr__(self, "_answers", answers)
        return self

    def _by_answer(self) -> list[tuple[str, float]] | None:
        if not is_known(self.token_logprobs) or self.token_logprobs.ndim != 2:
            return None
        logprobs = np.asarray(self.token_logprobs).sum(-1).tolist()
        names = map(brief, self._answers) if self._answers else (f"answer {n}" for n in range(len(logprobs)))
        return list(zip(names, logprobs, strict=True))

    def __repr__(self) -> str:
        if (answers := self._by_answer()) is None:
            return short_repr(self, token_logprobs=self.token_logprobs, **self.captured)
        scores = [f"log p({name})={logprob:.3f}" for name, logprob in answers[:_ANSWERS_IN_REPR]]
        more = f"{len(answers) - len(scores)} more answers" if len(answers) > len(scores) else ""
        return short_repr(self, *scores, more, next_logits=None if answers else self.next_logits, **self.captured)

    def _repr_html_(self) -> str | None:
        if not (answers := self._by_answer()):
            return None
        rows = [(name, f"{logprob:.3f}", f"{np.exp(logprob):.3g}") for name, logprob in answers]
        sites = [(site, brief(values)) for site, values in self.captured.items()]
        return display(
            "Outputs", table_html(("Answer", "log p", "Probability"), rows), table_html(("Captured", "Shape"), sites)
        )
