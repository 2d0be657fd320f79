"""The settings of the one decoder: its architecture, which a checkpoint gives, and its runtime, which `load` picks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self, runtime_checkable

from jax.sharding import Mesh

from jaxprobe.util.text import short_repr


@dataclass(frozen=True)
class Recurrence:
    """The layers that have the gated delta rule in place of attention, and their sizes."""

    layers: tuple[int, ...]
    heads: int
    head_size: int
    key_heads: int  # consecutive heads share one's queries and keys
    key_size: int
    taps: int  # of the convolution


@runtime_checkable
class Sizes(Protocol):
    """What the decoder and a vision tower both have, and what gives their sites' shapes."""

    @property
    def layers(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_size(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def mlp_width(self) -> int: ...
    @property
    def recurrence(self) -> Recurrence | None: ...


@dataclass(frozen=True)
class Rope:
    """Rotary embedding, reduced to what every scaling method comes to."""

    frequencies: tuple[float, ...]  # if there are too few for a head, its last features do not turn
    axes: tuple[int, ...]  # the position axis that each frequency reads; all 0 but for M-RoPE
    magnitude: float = 1.0


@dataclass(frozen=True)
class Runtime:
    """How the decoder is run. It changes the speed and the rounding, and never the function that is computed."""

    mesh: Mesh | None = None  # None on one device
    platform: str = "cpu"  # what padding, microbatches and rounding are chosen for
    kernel: Callable[..., Any] | None = None  # fused attention
    widened: bool = False  # compute in float32 from bfloat16 weights, a layer at a time, to measure rounding noise
    halved: bool = False  # split each matmul in two, for decoding a few rows on a CPU


@dataclass(frozen=True)
class DecoderConfig:
    """The decoder's architecture, as `model.config`.

    Attributes:
        layers: The number of layers.
        heads: The query heads in each attention layer.
        kv_heads: The key and value heads in each layer. With grouped queries there are fewer of these.
        head_size: The features of one head.
        width: The features of the residual stream.
        mlp_width: The neurons in each layer.
        vocabulary: The number of logits.
        context: The most tokens that a prompt and its reply may have.
        head_counts: The heads that each layer has at `z`. They differ only in a model with recurrent layers.
        attention_layers: The layers that have attention, and so the sites from `q` to `pattern`.
    """

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    width: int
    mlp_width: int
    vocabulary: int
    context: int
    norm_eps: float
    rope: Rope
    windows: tuple[int, ...] = ()  # each layer's sliding window, 0 for none; empty if no layer has one
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied: bool = False
    extra_embeddings: int = 0  # input rows that the head lacks
    add_image_features: bool = False  # added to the placeholder's embedding instead of replacing it
    activation: str = "silu"  # of the MLP's gate
    gains_from_one: bool = False  # each norm multiplies by one plus its weight
    output_norms: bool = False  # what attention and the MLP write is normalised before it is added
    scaled_embeddings: bool = False  # words, and not image features, are multiplied by the root of the width
    score_scale: float | None = None  # in place of one over the root of the head size
    score_cap: float | None = None  # these two bound their values softly, by tanh
    logit_cap: float | None = None
    window_rope: Rope | None = None  # in the layers that have a window
    two_way: Literal["pictures", "prompt"] | None = None  # the tokens that attend to each other in both directions
    deepstack: int = 0  # after each of so many first layers, more image features are added
    gated_heads: bool = False  # each attention head's output is multiplied by a sigmoid
    recurrence: Recurrence | None = None
    runtime: Runtime = field(default=Runtime(), repr=False)

    def running(self, **runtime: Any) -> Self:
        # The same architecture, with some of the runtime's fields changed.
        return replace(self, runtime=replace(self.runtime, **runtime))

    def layers_of_kind(self, recurrent: bool) -> tuple[int, ...]:
        own = self.recurrence.layers if self.recurrence else ()
        return tuple(layer for layer in range(self.layers) if (layer in own) == recurrent)

    @property
    def attention_layers(self) -> tuple[int, ...]:
        return self.layers_of_kind(recurrent=False)

    @property
    def head_counts(self) -> tuple[int, ...]:
        own = self.recurrence
        return tuple(own.heads if own and layer in own.layers else self.heads for layer in range(self.layers))

    @property
    def feature_width(self) -> int:
        # Of an encoded image token: its input, and then what `deepstack` adds.
        return (1 + self.deepstack) * self.width

    @property
    def position_axes(self) -> int:
        return max(self.rope.axes) + 1

    @property
    def rounds_keys(self) -> bool:
        # Whether bfloat16 weights give bfloat16 queries and keys. Qwen2's biases put a few channels in the hundreds,
        # whose rounding would swamp the rest.
        return self.runtime.platform != "cpu" and not self.qkv_bias

    @property
    def can_fuse(self) -> bool:
        # Whether a device's attention kernel suits it in bfloat16. None of them caps its scores.
        return self.rounds_keys and self.score_cap is None

    @property
    def layer_parameters(self) -> int:
        # Matrix entries in one layer, on average.
        rows = len(self.attention_layers) * ((2 + self.gated_heads) * self.heads + 2 * self.kv_heads) * self.head_size
        if own := self.recurrence:
            rows += len(own.layers) * (3 * own.heads * own.head_size + 2 * own.key_heads * own.key_size)
        return self.width * (rows // self.layers + 3 * self.mlp_width)

    def __repr__(self) -> str:
        names = ("layers", "heads", "kv_heads", "head_size", "width", "mlp_width", "vocabulary", "context")
        return short_repr(self, **{name: getattr(self, name) for name in names})
