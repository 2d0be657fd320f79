"""The towers that take a picture of any size and place its patches by 2-D rope: Pixtral's and Qwen2.5-VL's."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Bool, Float, Int

from jaxprobe.nn.ops import ACTIVATIONS, contract, declare, in_blocks, linear, rotate
from jaxprobe.nn.vit import BlockConfig, Blocks, Heads, full_attention

QUERY_BLOCK = 256  # Qwen2.5-VL takes up to 65,536 patches


class PixtralVision(nn.Module):
    blocks: BlockConfig
    patch_size: int
    theta: float
    width: int
    activation: str  # of the connector
    connector_bias: bool

    @nn.compact
    def __call__(self, picture: Float[Array, "3 height width"]) -> Float[Array, "token width"]:
        blocks, side = self.blocks, self.patch_size
        ends = declare(self, "ends", {"patch": (blocks.width, 3 * side * side), **blocks.norm_shapes("first_norm")})
        patches = rearrange(picture, "c (h p) (w q) -> h w (c p q)", p=side, q=side)
        rows, columns = np.indices(patches.shape[:2]).reshape(2, -1)
        frequencies = _frequencies(self.theta, blocks.width // blocks.heads)
        angles = _angles(rows, columns, frequencies[0::2], frequencies[1::2])

        def attend(q: Heads, k: Heads, v: Heads, _: Int[Array, ""]) -> Heads:
            return full_attention(rotate(q, angles), rotate(k, angles).astype(k.dtype), v)

        x = blocks.norm(linear(patches.reshape(len(rows), -1), ends, "patch"), ends, "first_norm")
        x, _ = Blocks(blocks, name="blocks")(x, attend)
        shapes: dict[str, tuple[int, ...]] = {"up": (self.width, blocks.width), "down": (self.width, self.width)}
        if self.connector_bias:
            shapes |= dict.fromkeys(("up_bias", "down_bias"), (self.width,))
        connector = declare(self, "connector", shapes)
        return linear(ACTIVATIONS[self.activation](linear(x, connector, "up")), connector, "down")


class QwenVision(nn.Module):
    """Each token is a square of patches. They stay in raster order; only attention gathers them into windows."""

    blocks: BlockConfig
    patch_size: int
    frames: int  # a still is repeated this often within a patch
    merge: int  # patches along a token's side
    window: int  # tokens along a window's side
    global_blocks: tuple[int, ...]
    theta: float
    width: int

    @nn.compact
    def __call__(self, patches: Float[Array, "row column patch pixel"]) -> Float[Array, "token width"]:
        blocks, merge, (rows, columns, group, pixels) = self.blocks, self.merge, patches.shape
        ends = declare(self, "ends", {"patch": (blocks.width, pixels), **blocks.norm_shapes("final_norm")})
        row, column, down, across = np.indices((rows, columns, merge, merge)).reshape(4, -1)
        frequencies = _frequencies(self.theta, blocks.width // blocks.heads // 2)
        angles = _angles(row * merge + down, column * merge + across, frequencies, frequencies)
        is_global = jnp.asarray(np.isin(np.arange(blocks.depth), self.global_blocks))

        def everywhere(q: Heads, k: Heads, v: Heads) -> Heads:
            return in_blocks(lambda queries: full_attention(queries, k, v), (q,), QUERY_BLOCK)

        def nearby(q: Heads, k: Heads, v: Heads) -> Heads:
            return _window_attention(q, k, v, (rows, columns), self.window)

        def attend(q: Heads, k: Heads, v: Heads, index: Int[Array, ""]) -> Heads:
            q, k = rotate(q, angles), rotate(k, angles).astype(k.dtype)
            return jax.lax.cond(is_global[index], everywhere, nearby, q, k, v)

        x, _ = Blocks(blocks, name="blocks")(linear(patches.reshape(-1, pixels), ends, "patch"), attend)
        merged = blocks.norm(x, ends, "final_norm").reshape(rows * columns, -1)
        wide = group * blocks.width
        shapes = {"up": (wide, wide), "up_bias": (wide,), "down": (self.width, wide), "down_bias": (self.width,)}
        connector = declare(self, "connector", shapes)
        return linear(ACTIVATIONS["gelu"](linear(merged, connector, "up")), connector, "down")


def _window_attention(q: Heads, k: Heads, v: Heads, grid: tuple[int, int], side: int) -> Heads:
    """Windows at the right and bottom edges are ragged: they are filled up, and the filling is hidden."""
    order = np.arange(len(q)).reshape(*grid, -1)
    filled = np.pad(order, [(0, -count % side) for count in grid] + [(0, 0)], constant_values=-1)
    members = rearrange(filled, "(h p) (w q) patch -> (h w) (p q patch)", p=side, q=side)
    real: Bool[np.ndarray, "window member"] = members >= 0
    scores = contract("wqhd,wkhd->whqk", q[members], k[members]) * q.shape[-1] ** -0.5
    pattern = jax.nn.softmax(jnp.where(real[:, None, None], scores, -jnp.inf))
    attended = contract("whqk,wkhd->wqhd", pattern, v[members])
    return attended.reshape(-1, *q.shape[1:])[np.argsort(members, axis=None)[-len(q) :]]


def _frequencies(theta: float, size: int) -> Float[np.ndarray, " half"]:
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)  # rounded where PyTorch rounds


def _angles(
    rows: Int[np.ndarray, " patch"],
    columns: Int[np.ndarray, " patch"],
    of_rows: Float[np.ndarray, " quarter"],
    of_columns: Float[np.ndarray, " quarter"],
) -> Float[Array, "patch half"]:
    return jnp.concatenate([jnp.asarray(rows)[:, None] * of_rows, jnp.asarray(columns)[:, None] * of_columns], -1)
