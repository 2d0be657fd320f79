"""Rope settings, reduced to frequencies."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxprobe.core.config import Rope
from jaxprobe.families.settings import refuse_unknown, require, unsupported

_ORIGINAL = "original_max_position_embeddings"
_SETTINGS = {
    "default": (),
    "mrope": (),
    "linear": ("factor",),
    "dynamic": ("factor",),  # it acts only past the context length, which we refuse
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate"),
}


def check_rope(settings: Mapping[str, Any]) -> str:
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if kind not in _SETTINGS:
        raise unsupported("rope_type", kind, ", ".join(_SETTINGS))
    require(settings, partial_rotary_factor=(1, None))
    common = ("rope_type", "type", "rope_theta", "mrope_section", "partial_rotary_factor", _ORIGINAL)
    refuse_unknown(settings, (*common, *_SETTINGS[kind]))
    return kind


def read_rope(settings: Mapping[str, Any], head_size: int, context: int) -> tuple[Rope, int]:
    """The rope and the context length that it allows."""
    kind = check_rope(settings)
    theta, factor, original = settings["rope_theta"], settings.get("factor"), settings.get(_ORIGINAL, context)
    # Rounded where PyTorch rounds: an error of one bit grows with the position.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    magnitude = 1.0
    if kind == "linear":
        frequencies = frequencies / settings["factor"]
    elif kind == "llama3":
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        turns = original * frequencies / (2 * math.pi)
        frequencies = _blend(frequencies, settings["factor"], kept=np.clip((turns - low) / (high - low), 0, 1))
    elif kind == "yarn":
        factor = factor or context / original
        frequencies = _blend(frequencies, factor, kept=1 - _yarn_ramp(settings, head_size, original))
        magnitude = settings.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
        context = max(context, int(original * factor))
    sections = settings.get("mrope_section") or [head_size // 2]
    if sum(sections) != head_size // 2:
        raise unsupported("mrope_section", sections, f"sections that add up to {head_size // 2}")
    axes = np.repeat(np.arange(len(sections)), sections)
    return Rope(tuple(frequencies.tolist()), tuple(axes.tolist()), magnitude), context


def _blend(
    frequencies: Float[np.ndarray, " half"], factor: float, kept: Float[np.ndarray, " half"]
) -> Float[np.ndarray, " half"]:
    return frequencies * kept + frequencies / factor * (1 - kept)


def _yarn_ramp(settings: Mapping[str, Any], head_size: int, original: int) -> Float[np.ndarray, " half"]:
    def index_with(turns: float) -> float:
        return head_size / 2 * math.log(original / (2 * math.pi * turns), settings["rope_theta"])

    low, high = index_with(settings.get("beta_fast") or 32), index_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_size - 1)
    return np.clip((np.arange(head_size // 2, dtype=np.float32) - low) / ((high - low) or 0.001), 0, 1)
