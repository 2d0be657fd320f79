"""What a forward pass returns."""

from flax import struct
from jaxtyping import Array, Float

from jaxprobe.core.captures import LOGITS
from jaxprobe.core.sites import SITES


class Captured(struct.PyTreeNode):
    """Captures, read as attributes: `seen.pattern` is `[layer, head, query, key]`, `seen.z` is
    `[layer, head, token, feature]`, `seen.resid_post` is `[layer, token, width]` and `seen.logits` is
    `[token, vocabulary]`."""

    captured: dict[str, Array]

    def __getattr__(self, name: str) -> Array:
        if name not in (*SITES, LOGITS):
            raise AttributeError(name)
        if name not in self.captured:
            raise AttributeError(f"{name} was not captured. Pass capture=jp.Capture({name}=...).")
        return self.captured[name]


class Outputs(Captured):
    """The answers' scores and the captures, all float32."""

    next_logits: Float[Array, "*batch vocabulary"]  # for the token that follows the prompt
    token_logits: Float[Array, "*batch answer step"]  # of each answer token; 0 past an answer's end
    token_logprobs: Float[Array, "*batch answer step"]

    @property
    def logprobs(self) -> Float[Array, "*batch answer"]:
        return self.token_logprobs.sum(-1)
