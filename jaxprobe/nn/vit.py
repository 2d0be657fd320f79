"""The parts of a vision transformer that several families share.

`Blocks` is the stack of layers in every tower. `Vit` puts learned positions before it, for square pictures of one size.
A tower that takes a picture of any size is made of `Blocks`, `Patches` and `axial_angles`, in its family's file.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Bool, Float, Int

from jaxprobe.interventions.applying import Columns
from jaxprobe.interventions.sites import SITES, VISION
from jaxprobe.interventions.taps import Buffers, Taps
from jaxprobe.nn import attention
from jaxprobe.nn.ops import (
    ACTIVATIONS,
    Weights,
    contract,
    declare,
    in_blocks,
    layer_norm,
    linear,
    rms_norm,
    rotate,
    take_layer,
)
from jaxprobe.util.arrays import AnyArray, pad_to
from jaxprobe.util.lengths import coarse_bucket
from jaxprobe.util.text import short_repr

QUERY_BLOCK = 1024
_FEWEST_TOKENS = 32  # to which `Patches` are padded

Heads = Float[Array, "token head size"]
Attend = Callable[[Heads, Heads, Heads, Int[Array, ""]], Heads]  # q, k, v and the block's index


@dataclass(frozen=True)
class BlockConfig:
    """The vision tower's sizes, as `model.vision_config`.

    Attributes:
        layers: The number of layers, up to the last one that the model reads. LLaVA leaves out CLIP's top one.
        heads: The heads in each layer.
        head_size: The features of one head.
        width: The features of the residual stream.
        mlp_width: The neurons in each layer.
    """

    depth: int  # blocks above the last one that is read are left out
    width: int
    heads: int
    mlp_width: int
    activation: str
    norm_eps: float
    rms_norm: bool = False
    gated: bool = False
    qkv_bias: bool = True
    out_bias: bool = True
    mlp_bias: bool = True
    layer_scale: bool = False

    @property
    def layers(self) -> int:
        return self.depth

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def recurrence(self) -> None:
        return None

    def norm_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys([name] if self.rms_norm else [name, f"{name}_bias"], (self.width,))

    def norm(self, x: Float[Array, "... width"], weights: Weights, name: str) -> Float[Array, "... width"]:
        if self.rms_norm:
            return rms_norm(x, weights[name], self.norm_eps)
        return layer_norm(x, weights, name, self.norm_eps)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width = self.width
        mlp = {"up": (self.mlp_width, width), "down": (width, self.mlp_width)}
        if self.gated:
            mlp["gate"] = mlp["up"]
        shapes: dict[str, tuple[int, ...]] = {**dict.fromkeys(("q", "k", "v", "out"), (width, width)), **mlp}
        biased = ["q", "k", "v"] if self.qkv_bias else []
        if self.out_bias:
            biased.append("out")
        if self.mlp_bias:
            biased.extend(mlp)
        shapes |= {f"{name}_bias": shapes[name][:1] for name in biased}
        if self.layer_scale:
            shapes |= dict.fromkeys(("attention_scale", "mlp_scale"), (width,))
        return shapes | self.norm_shapes("attention_norm") | self.norm_shapes("mlp_norm")

    def __repr__(self) -> str:
        names = ("layers", "heads", "head_size", "width", "mlp_width")
        return short_repr(self, **{name: getattr(self, name) for name in names})


def full_attention(
    q: Heads, k: Heads, v: Heads, _: Int[Array, ""] | None = None, keys: Int[Array, ""] | None = None
) -> Heads:
    """Every token sees every other, or the first `keys`. `k` and `v` set the dtype of the matmuls."""

    def attend(q: Float[Array, "*head token size"], k: Array, v: Array) -> Float[Array, "*head token size"]:
        scores = contract("...qd,...kd->...qk", q, k) * q.shape[-1] ** -0.5
        if keys is not None:
            scores = jnp.where(jnp.arange(scores.shape[-1]) < keys, scores, -jnp.inf)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        return contract("...qk,...kd->...qd", weights, v) / weights.sum(-1, keepdims=True)  # the smaller to divide

    def head_by_head(*parts: Array) -> Array:  # one head's scores stay in a CPU's cache, which halves the time
        return jax.lax.map(lambda own: attend(*own), parts)

    def block(queries: Heads) -> Heads:
        by_head = (part.swapaxes(0, 1) for part in (queries, k, v))
        return jax.lax.platform_dependent(*by_head, cpu=head_by_head, default=attend).swapaxes(0, 1)

    return in_blocks(block, (q,), QUERY_BLOCK)


@dataclass(frozen=True)
class Mixing:
    """How a tower's tokens attend to each other. By default each sees all others in its tile."""

    attend: Attend = full_attention  # after rope
    angles: Float[Array, "token half"] | None = None  # of rope
    # What `attend` lets some queries see in one block. Only edits and captures of the maps need it.
    visible: Callable[[Int[Array, " query"], Int[Array, ""]], Bool[Array, "#query key"]] | None = None


@dataclass(kw_only=True)
class TowerTaps(Taps[BlockConfig]):
    """The taps of a picture whose first position is `start`. The tower runs from `layer`, and renews `buffers`."""

    stored: Float[Array, "layer position width"] | None = None  # each `resid_post`; without it, `layer` must be 0
    depth: Int[Array, ""] | None = None  # run only so many blocks, for captures alone


class Blocks(nn.Module):
    """Pre-norm transformer blocks over each tile."""

    config: BlockConfig

    @nn.compact
    def __call__(
        self,
        tiles: Float[Array, "tile token width"],
        taps: TowerTaps | None,
        mixing: Mixing = Mixing(),
        keep: tuple[int, ...] = (),
    ) -> tuple[Float[Array, "tile token width"], list[Float[Array, "tile token width"]]]:
        """The last block's output, and those of the blocks in `keep`."""
        config, count = self.config, tiles.shape[1]
        stack = declare(self, "layers", config.shapes(), stack=config.depth)

        def one_tile(buffers: Buffers, tile: tuple[Array, Array]) -> tuple[Buffers, tuple[Array, list[Array]]]:
            x, start = tile
            kept, first = [x] * len(keep), cast(Any, 0)
            if taps is not None and taps.stored is not None:
                first, positions = taps.layer, start + jnp.arange(count)
                x = jnp.where(first > 0, taps.stored[first - 1, positions], x)
                kept = [taps.stored[block, positions] for block in keep]

            def step(index: Int[Array, ""], state: tuple[Array, list[Array], Buffers]) -> Any:
                x, kept, buffers = state
                own = taps and replace(taps, layer=index, start=start, count=count, buffers=buffers)
                x = _block(config, take_layer(stack, index), x, index, mixing, own)
                kept = [jnp.where(index == block, x, old) for block, old in zip(keep, kept, strict=True)]
                return x, kept, own.buffers if own else ()

            # Blocks are rematerialised, so that `grad` keeps only their inputs.
            end = config.depth if taps is None or taps.depth is None else taps.depth
            x, kept, buffers = jax.lax.fori_loop(
                first, end, jax.checkpoint(step, prevent_cse=False), (x, kept, buffers)
            )
            return buffers, (x, kept)

        # One tile at a time: a tile already fills the matmul units, and memory stays that of one.
        starts = (taps.start if taps else 0) + count * jnp.arange(len(tiles))
        buffers, outputs = jax.lax.scan(one_tile, taps.buffers if taps else (), (tiles, starts))
        if taps is not None:
            taps.buffers = buffers
        return outputs


def _block(
    config: BlockConfig,
    weights: Weights,
    x: Float[Array, "token width"],
    index: Int[Array, ""],
    mixing: Mixing,
    taps: TowerTaps | None,
) -> Float[Array, "token width"]:
    def tap(site: str, values: Array) -> Array:
        return values if taps is None else taps(VISION + site, values, taps.start + jnp.arange(taps.count))

    x = tap("resid_pre", x)
    normed = config.norm(x, weights, "attention_norm")
    q, k, v = (tap(name, linear(normed, weights, name).reshape(len(x), config.heads, -1)) for name in "qkv")
    if mixing.angles is not None:
        q, k = rotate(q, mixing.angles), rotate(k, mixing.angles)
    k, v = k.astype(weights["k"].dtype), v.astype(weights["k"].dtype)
    z = tap("z", mixing.attend(q, k, v, index) if taps is None else _attend_with_maps(q, k, v, mixing, taps))
    attended = linear(z.reshape(x.shape), weights, "out") * weights.get("attention_scale", 1)
    x = tap("resid_mid", x + tap("attn_out", attended))

    normed, activation = tap("mlp_in", config.norm(x, weights, "mlp_norm")), ACTIVATIONS[config.activation]
    hidden = linear(normed, weights, "up")
    hidden = activation(linear(normed, weights, "gate")) * hidden if config.gated else activation(hidden)
    written = linear(tap("mlp_hidden", hidden), weights, "down") * weights.get("mlp_scale", 1)
    return tap("resid_post", x + tap("mlp_out", written))


def _attend_with_maps(q: Heads, k: Heads, v: Heads, mixing: Mixing, taps: TowerTaps) -> Heads:
    own = jnp.arange(taps.count)

    def maps_of(rows: Int[Array, " query"]) -> tuple[Array, Array]:
        scores = contract("qhd,khd->hqk", q[rows], k) * q.shape[-1] ** -0.5
        visible = jnp.ones((1, taps.count), bool) if mixing.visible is None else mixing.visible(rows, taps.layer)
        return attention.edited_maps(taps, VISION, scores, taps.start + rows, Columns(taps.start + own, visible))

    in_order = jnp.arange(taps.tokens.length) - taps.start
    attention.record_maps(taps, maps_of, jnp.where(in_order < 0, taps.count, in_order))
    if not any(SITES[edit.site].is_map for edit in taps.edits):
        return mixing.attend(q, k, v, taps.layer)
    return in_blocks(lambda rows: contract("hqk,khd->qhd", maps_of(rows)[1], v), (own,), attention.QUERY_BLOCK)


@dataclass(frozen=True)
class VitConfig:
    blocks: BlockConfig
    image_size: int
    patch_size: int
    patch_bias: bool = True
    class_token: bool = False
    first_norm: bool = False
    final_norm: bool = False
    second_block: int | None = None  # an earlier block, whose output is joined on behind the features

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size

    def patches(self, tiles: Float[AnyArray, "tile 3 height width"]) -> Float[AnyArray, "tile patch pixel"]:
        patch, side = self.patch_size, self.grid * self.patch_size
        return rearrange(tiles[..., :side, :side], "t c (h p) (w q) -> t (h w) (c p q)", p=patch, q=patch)


class Vit(nn.Module):
    """A square image at a fixed size with learned positions: CLIP, SigLIP and their kin."""

    config: VitConfig

    @nn.compact
    def __call__(
        self, tiles: Float[Array, "tile 3 height width"], taps: TowerTaps | None
    ) -> Float[Array, "tile patch feature"]:
        """Patch features in raster order, without the class token."""
        config, blocks = self.config, self.config.blocks
        width, patch = blocks.width, config.patch_size
        first_patch = 1 if config.class_token else 0
        tokens = first_patch + config.grid**2
        shapes: dict[str, tuple[int, ...]] = {"patch": (width, 3 * patch * patch), "positions": (tokens, width)}
        if config.patch_bias:
            shapes["patch_bias"] = (width,)
        if config.class_token:
            shapes["class_token"] = (width,)
        if config.first_norm:
            shapes |= blocks.norm_shapes("first_norm")
        if config.final_norm:
            shapes |= blocks.norm_shapes("final_norm")
        ends = declare(self, "ends", shapes)

        x = linear(config.patches(tiles), ends, "patch")
        if config.class_token:
            x = jnp.concatenate([jnp.broadcast_to(ends["class_token"], (len(x), 1, width)), x], 1, dtype=x.dtype)
        x += ends["positions"]
        if config.first_norm:
            x = blocks.norm(x, ends, "first_norm")
        keep = () if config.second_block is None else (config.second_block,)
        x, second = Blocks(blocks, name="blocks")(x, taps, keep=keep)
        if config.final_norm:
            x = blocks.norm(x, ends, "final_norm")
        return jnp.concatenate([x, *second], -1)[:, first_patch:]


class Patches(NamedTuple):
    """A picture in raster order, padded to one of few lengths. Its grid is data, so a new size compiles nothing."""

    values: Float[AnyArray, "token patch pixel"]
    tokens: Int[AnyArray, ""]  # before padding
    columns: Int[AnyArray, ""]
    windows: Int[AnyArray, "window member"] | None = None  # the tokens of each, filled up with -1

    @classmethod
    def of(cls, grid: Float[AnyArray, "row column patch pixel"]) -> "Patches":
        rows, columns = grid.shape[:2]
        values = pad_to(grid.reshape(-1, *grid.shape[2:]), coarse_bucket(max(rows * columns, _FEWEST_TOKENS)))
        return cls(values, np.int32(rows * columns), np.int32(columns))


def axial_frequencies(theta: float, size: int) -> Float[np.ndarray, " half"]:
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)  # rounded where PyTorch rounds


def axial_angles(
    rows: Int[Array, " patch"],
    columns: Int[Array, " patch"],
    of_rows: Float[np.ndarray, " quarter"],
    of_columns: Float[np.ndarray, " quarter"],
) -> Float[Array, "patch half"]:
    """2-D rope: half of a head's pairs turn with the patch's row, and half with its column."""
    return jnp.concatenate([rows[:, None] * of_rows, columns[:, None] * of_columns], -1)
