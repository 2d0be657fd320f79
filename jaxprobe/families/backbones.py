"""Config translation and tensor names of the language models."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxprobe.core.config import DecoderConfig
from jaxprobe.families.rope import check_rope, read_rope
from jaxprobe.families.settings import refuse_unknown, require, unsupported, with_defaults
from jaxprobe.families.tensors import Stored, Table, affine_rows

BACKBONES = ("llama", "mistral", "qwen2", "qwen3")
ROPE_BUFFERS = r".*rotary_emb\.inv_freq"  # older checkpoints store them; they follow from the config

_READ = (
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_size", "hidden_act"),
    *("intermediate_size", "vocab_size", "max_position_embeddings", "rms_norm_eps", "partial_rotary_factor"),
    *("rope_theta", "rope_scaling", "rope_parameters", "is_llama_config"),
)
_WINDOWS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_READ_BY = {
    "llama": ("attention_bias", "mlp_bias"),
    "mistral": ("sliding_window",),
    "qwen2": _WINDOWS,
    "qwen3": (*_WINDOWS, "attention_bias"),
}


def decoder_config(
    backbone: str, settings: Mapping[str, Any], tied: bool, known: Collection[str] = ()
) -> DecoderConfig:
    """`known` names the settings beside the decoder's that the family has read or knows to be harmless."""
    if backbone not in BACKBONES:
        raise unsupported("model_type", backbone, ", ".join(BACKBONES))
    own = (*_READ, *_READ_BY[backbone])
    refuse_unknown(settings, (*own, *known))
    require(settings, hidden_act=("silu",), partial_rotary_factor=(1, None))
    check_rope(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    config = with_defaults(backbone, {name: settings[name] for name in own if name in settings})

    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise unsupported("num_key_value_heads", kv_heads, f"divisors of {heads}")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    rope, context = read_rope(config.rope_parameters, head_size, config.max_position_embeddings)
    biased = bool(getattr(config, "attention_bias", False))
    return DecoderConfig(
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        vocabulary=config.vocab_size,
        context=context,
        norm_eps=config.rms_norm_eps,
        rope=rope,
        windows=_windows(config),
        qkv_bias=biased or backbone == "qwen2",
        out_bias=biased,
        mlp_bias=bool(getattr(config, "mlp_bias", False)),
        qk_norm=backbone == "qwen3",
        tied=tied,
    )


def _windows(config: Any) -> tuple[int, ...]:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise unsupported("layer_types", sorted(set(kinds)), "full_attention, sliding_attention")
    windows = tuple((getattr(config, "sliding_window", None) or 0) * (kind == "sliding_attention") for kind in kinds)
    return windows if any(windows) else ()


def decoder_table(config: DecoderConfig, prefix: str, head: str) -> Table:
    """The decoder under transformers' names. `prefix` is what precedes `layers`, such as `model.`."""
    layer = prefix + "layers.{layer}."
    modules = {
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        "out": "self_attn.o_proj",
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    }
    table = affine_rows("decoder/layers", layer, modules)
    for name, heads in (("q", config.heads), ("k", config.kv_heads), ("v", config.kv_heads)):
        rows = heads * config.head_size
        table[f"decoder/layers/{name}"] = Stored(f"{layer}self_attn.{name}_proj.weight", (rows, config.width))
        table[f"decoder/layers/{name}_bias"] = Stored(f"{layer}self_attn.{name}_proj.bias", (rows,))
    return table | {
        "decoder/layers/out": Stored(
            f"{layer}self_attn.o_proj.weight", (config.width, config.heads * config.head_size)
        ),
        "decoder/ends/embedding": Stored(f"{prefix}embed_tokens.weight"),
        "decoder/ends/norm": Stored(f"{prefix}norm.weight"),
        "decoder/ends/head": Stored(head),
    }
