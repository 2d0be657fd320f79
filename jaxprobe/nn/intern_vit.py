"""InternVL's tower and connector."""

import flax.linen as nn
from einops import rearrange
from jaxtyping import Array, Float

from jaxprobe.nn.ops import ACTIVATIONS, declare, layer_norm, linear
from jaxprobe.nn.vit import Vit, VitConfig

SHUFFLE = 2  # patches along a token's side
_CONNECTOR_EPS = 1e-5  # PyTorch's default, whatever the tower's is


class InternVision(nn.Module):
    tower: VitConfig
    width: int

    @nn.compact
    def __call__(self, tiles: Float[Array, "tile 3 side side"]) -> Float[Array, "token width"]:
        patches = Vit(self.tower, name="vit")(tiles)
        sizes = {"p": SHUFFLE, "q": SHUFFLE, "h": self.tower.grid // SHUFFLE}
        merged = rearrange(patches, "tile (h p w q) feature -> (tile h w) (p q feature)", **sizes)
        wide = merged.shape[-1]
        shapes = {"norm": (wide,), "up": (self.width, wide), "down": (self.width, self.width)}
        connector = declare(self, "connector", shapes | {f"{name}_bias": shape[:1] for name, shape in shapes.items()})
        hidden = linear(layer_norm(merged, connector, "norm", _CONNECTOR_EPS), connector, "up")
        return linear(ACTIVATIONS["gelu"](hidden), connector, "down")
