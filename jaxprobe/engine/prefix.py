"""What prompts about one picture share: its features, and the keys and values up to its last token."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jaxprobe.devices.mesh import MODEL, MeshShape, spread
from jaxprobe.devices.microbatches import COSTS, PICTURES_KEPT
from jaxprobe.errors import InputError
from jaxprobe.model.model import Model, Params
from jaxprobe.model.passes import Layers, prefix_cache
from jaxprobe.model.vision import encode_pictures, pictures_at_once, place
from jaxprobe.nn.inputs import KeyValues, pad_tokens
from jaxprobe.nn.masks import first_changed
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.util import work
from jaxprobe.util.arrays import pad_to, stack_rows
from jaxprobe.util.lengths import past_bucket
from jaxprobe.util.text import counted, short_repr

_MOST_WAITING = 32  # prompts, for enough new pictures to fill a batch of the tower

Item = TypeVar("Item")
Cache = tuple[KeyValues, ...]  # for each layer, with a leading axis of rows


class PrefixCache:
    """Shares the work on a picture between the questions about it.

    It keeps the vision features of the last few pictures, and the decoder's keys and values up to their last token.
    Pass one as `cache=` to several sweeps, and each picture goes through the vision tower once. Entries are kept apart
    by model and weights, so one cache can serve several models.

    Args:
        size: How many pictures to keep. The one that was used longest ago is dropped first.

    Example:
        ```python
        cache = jp.PrefixCache()
        for question in ("Is the cat on the left or the right?", "Is the dog on the left or the right?"):
            asked = processor(question, "photo.jpg", answers=["Left", "Right"])
            print(jp.sweep_heads(model, params, asked, at="text", cache=cache).min().item())
        ```
    """

    def __init__(self, size: int = PICTURES_KEPT) -> None:
        if size < 1:
            raise InputError(f"A cache's size is {size}. Give room for 1 picture or more.")
        self._size, self._features, self._prefixes = size, _Recent(size), _Recent(size)

    def encode(self, model: Model, params: Params, prompt: Prompt) -> Prompt:
        # `model.encode`, with the features of known pictures taken from the cache.
        if not _can_share(model, prompt):
            return model.encode(params, prompt)
        features = self._features_of(model, params, [prompt], batched=False)
        return Prompt(prompt.inputs.replace(pixels=(), features=place(features, prompt.tokens.image_slot)), prompt.host)

    def prefetch(
        self, model: Model, params: Params, items: Iterable[Item], prompts_of: Callable[[Item], Iterable[Prompt | None]]
    ) -> Iterator[Item]:
        # Yields each item once its pictures have been through the tower, in a batch with those of the next items.
        waiting: list[Item] = []
        prompts: list[Prompt] = []
        for item in items:
            waiting.append(item)
            prompts += [own for own in prompts_of(item) if own is not None and _can_share(model, own)]
            room = max((pictures_at_once(model.network, own.inputs.pixels[0]) for own in prompts), default=1)
            pictures = {key for own in prompts for key in _picture_keys(own)}
            if room == 1 or len(pictures) >= room or len(waiting) >= _MOST_WAITING:
                if room > 1:
                    self._features_of(model, params, prompts, batched=True)
                yield from waiting
                waiting, prompts = [], []
        self._features_of(model, params, prompts, batched=True)
        yield from waiting

    def prefixes(
        self, model: Model, params: Params, layers: Layers, encoded: Sequence[Prompt], at_once: int = 1
    ) -> list[Cache]:
        # Each prompt's prefix, as one row. Up to `at_once` new ones are computed together, where that is faster.
        keys = [prefix_key(prompt) for prompt in encoded]
        prompt_of = dict(zip(keys, encoded, strict=True))

        def compute(missing: list[Hashable]) -> list[Cache]:
            return _prefixes(model, params, layers, [prompt_of[key] for key in missing], at_once)

        return self._prefixes.recall(model, params, keys, compute)

    def _features_of(self, model: Model, params: Params, prompts: Sequence[Prompt], batched: bool) -> list[Any]:
        pairs = [pair for own in prompts for pair in zip(_picture_keys(own), own.inputs.pixels, strict=True)]
        pixels = dict(pairs)

        def compute(missing: list[Hashable]) -> list[Any]:
            return encode_pictures(model.network, params, [pixels[key] for key in missing], batched)

        return self._features.recall(model, params, [key for key, _ in pairs], compute, keep_all=batched)

    def __repr__(self) -> str:
        return short_repr(self, f"holds {counted(len(self._features), 'picture')}", size=self._size)


class _Recent:
    """The values that were last asked for, for each model and its weights."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._held: OrderedDict[Hashable, Any] = OrderedDict()

    def recall(
        self,
        model: Model,
        params: Params,
        keys: Sequence[Hashable],
        compute: Callable[[list[Hashable]], list[Any]],
        keep_all: bool = False,
    ) -> list[Any]:
        """The value of each key. `compute` is called once, with the keys that are missing.

        With `keep_all`, all of these values are held even if they exceed the size, until the next new value comes.
        """
        weights = jax.tree.leaves(params)  # held with each entry, so that their ids are not reused
        owner = model, tuple(map(id, weights))
        found = {key: self._held.pop((owner, key))[0] for key in dict.fromkeys(keys) if (owner, key) in self._held}
        if missing := [key for key in dict.fromkeys(keys) if key not in found]:
            while self._held and len(self._held) + len(found) + len(missing) > self._size:
                self._held.popitem(last=False)
            found |= zip(missing, compute(missing), strict=True)
        self._held |= {(owner, key): (found[key], weights) for key in keys}
        while missing and not keep_all and len(self._held) > self._size:
            self._held.popitem(last=False)
        return [found[key] for key in keys]

    def __len__(self) -> int:
        return len(self._held)


def encode(model: Model, params: Params, prompt: Prompt, cache: PrefixCache | None) -> Prompt:
    """The encoded prompt, without any prefix of its own: the engine chooses where its passes start."""
    encoded = model.encode(params, prompt) if cache is None else cache.encode(model, params, prompt)
    return Prompt(encoded.inputs.replace(prefix=None), encoded.host)


def prefix_length(prompt: Prompt) -> int:
    """The number of tokens up to and including the last image token, or 0 if they can see the question."""
    end = np.flatnonzero(np.asarray(prompt.tokens.image_slot) >= 0).max(initial=-1) + 1
    return int(first_changed(prompt.tokens, end))


def prefix_key(prompt: Prompt) -> Hashable:
    return _picture_keys(prompt), np.asarray(prompt.tokens.ids)[: prefix_length(prompt)].tobytes()


def stack_padded(mesh: Mesh | None, length: int, arrays: list[Any]) -> Any:
    """Features of several lengths, as the rows of one array. One program would compile anew for each mix of lengths."""
    return _stacked(mesh, [own if len(own) == length else _padded(own, length) for own in arrays])


_padded = jax.jit(pad_to, static_argnums=1)


@partial(jax.jit, static_argnums=0)
def _stacked(mesh: Mesh | None, arrays: list[Any]) -> Any:
    return spread(mesh, stack_rows(arrays))


@partial(jax.jit, static_argnums=0)
def _each_row(mesh: Mesh | None, cache: Cache) -> list[Cache]:
    rows = [jax.tree.map(lambda leaf, row=row: leaf[row, None], cache) for row in range(len(cache[0].keys))]
    return spread(mesh, rows, MODEL)


def _prefixes(model: Model, params: Params, layers: Layers, encoded: list[Prompt], at_once: int) -> list[Cache]:
    config, alike = model.config, defaultdict(list)
    found: dict[int, Cache] = {}
    for index, prompt in enumerate(encoded):
        alike[past_bucket(prefix_length(prompt), "cpu")].append(index)  # run once a picture, but never padded by much
    for count, indices in alike.items():
        rows_per_device = max(1, COSTS[config.runtime.platform].full_pass // count)
        rows = min(at_once, MeshShape.of(config.runtime.mesh).data * rows_per_device)
        keep = past_bucket(count, config.runtime.platform)
        for own in (indices[first : first + rows] for first in range(0, len(indices), rows)):
            prompts = [encoded[index] for index in own + own[-1:] * (rows - len(own))]
            # Cut at the prefix, so that the result does not depend on which question came first.
            cut = (pad_tokens(each.tokens, prefix_length(each)).replace(branched=False) for each in prompts)
            tokens = stack_rows([pad_tokens(each, count) for each in cut])
            features = stack_padded(config.runtime.mesh, count, [each.inputs.features for each in prompts])
            cache = prefix_cache(config, params, layers, tokens, features, count, keep)
            found |= dict(zip(own, [cache] if rows == 1 else _each_row(config.runtime.mesh, cache), strict=False))
            work.done["prefixes"] += rows
    return [found[index] for index in range(len(encoded))]


def _can_share(model: Model, prompt: Prompt) -> bool:
    return bool(prompt.inputs.pixels) and prompt.host is not None and model.network.vision is not None


def _picture_keys(prompt: Prompt) -> tuple[Hashable, ...]:
    return tuple(placed.key for placed in prompt.notes.images)
