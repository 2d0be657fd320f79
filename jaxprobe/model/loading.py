"""Loading a checkpoint."""

import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from flax.traverse_util import unflatten_dict

from jaxprobe.checkpoints.locating import Checkpoint, ModelName, locate
from jaxprobe.checkpoints.mapping import network_of
from jaxprobe.core.dtypes import as_dtype
from jaxprobe.model.fingerprints import processor_fingerprint, weights_fingerprint
from jaxprobe.model.model import Model, Params
from jaxprobe.prompts.layout import Preprocessing
from jaxprobe.prompts.processor import Processor

_FLOAT32_SHARE = 0.6  # of the machine's memory, beyond which weights default to bfloat16 on a CPU too


def load(
    model: ModelName,
    *,
    dtype: Any = None,
    adapter: ModelName | None = None,
    max_image_tokens: int | None = None,
    image_fit: str | None = None,
    system_prompt: str | None = None,
    template: str | None = None,
) -> tuple[Model, Params, Processor]:
    """The model, its parameters and its processor, from a hub id, a short name or a folder.

    `dtype` defaults to float32 on a CPU where the model fits, and to bfloat16 otherwise. `adapter` is the folder or
    hub id of a PEFT LoRA, which is merged into the weights.
    """
    chosen = None if dtype is None else as_dtype(dtype)
    checkpoint = locate(model, adapter=adapter)
    processor = load_processor(checkpoint, Preprocessing(max_image_tokens, image_fit, system_prompt, template))
    return *load_weights(checkpoint, chosen), processor


def load_processor(checkpoint: Checkpoint, options: Preprocessing) -> Processor:
    family = checkpoint.family
    family.check_options(options)
    overrides: dict[str, Any] = {"system_prompt": options.system_prompt, "template": options.template}
    chat = replace(family.chat(), **{name: value for name, value in overrides.items() if value is not None})
    lay_out = None if family.vision is None else partial(family.lay_out, options=options)
    return Processor(family.decoder, chat, lay_out, options, processor_fingerprint(checkpoint.files, options))


def load_weights(checkpoint: Checkpoint, dtype: np.dtype | None) -> tuple[Model, Params]:
    _keep_compilations()
    dtype = default_dtype(checkpoint) if dtype is None else dtype
    arrays = {
        path: jax.device_put(parameter.read(dtype), may_alias=True).block_until_ready()
        for path, parameter in checkpoint.parameters.items()
    }
    params = {"params": unflatten_dict(arrays, sep="/")}
    family = checkpoint.family
    fingerprint = weights_fingerprint(params)
    return Model(network_of(family), checkpoint.name, checkpoint.revision, fingerprint, family.torch_layers), params


def default_dtype(checkpoint: Checkpoint) -> np.dtype:
    float32_bytes = 4 * sum(math.prod(parameter.shape) for parameter in checkpoint.parameters.values())
    fits = float32_bytes < _FLOAT32_SHARE * psutil.virtual_memory().total
    return as_dtype("float32" if jax.default_backend() == "cpu" and fits else "bfloat16")


def _keep_compilations() -> None:
    """Turn on JAX's persistent compilation cache, unless the user has set it up."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxprobe" / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
