"""Distributed alignment search (Geiger et al., 2024): a low-rank subspace whose swap carries the answer.

A swap is made at one layer, so it adds a known vector to each token: the projection of the clean activation less the
corrupt one. The model's gradient by that vector is carried on to the subspace outside the model.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from jaxtyping import Array, Float
from sklearn.utils.extmath import randomized_svd

from jaxprobe.engine.context import Context
from jaxprobe.engine.gradients import Gradients, check_gradient
from jaxprobe.engine.prefix import PrefixCache
from jaxprobe.errors import InputError, located, unknown
from jaxprobe.interventions.edits import Edit, affine
from jaxprobe.interventions.groups import Group
from jaxprobe.interventions.metrics import MetricLike, margin
from jaxprobe.model.model import Model, Params
from jaxprobe.nn.ops import contract
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.prompts.selectors import Selector
from jaxprobe.representations.collecting import collect
from jaxprobe.runs.statistics import Groups, caveats, pooled_mean
from jaxprobe.sweeps.alignment import align
from jaxprobe.sweeps.artifacts import DIRECTION_SITES, DirectionSite
from jaxprobe.sweeps.custom import sweep
from jaxprobe.sweeps.learning import check_schedule, on_host, training_order
from jaxprobe.sweeps.pending import check_single
from jaxprobe.sweeps.sweep import chosen_layers
from jaxprobe.util.notes import gathering, note
from jaxprobe.util.progress import progress_bar
from jaxprobe.util.text import short_repr

SWAPS = ("learned", "random", "full")
STEPS, LEARNING_RATE = 200, 0.03
_RANDOM_DRAWS = 3
_FIRST_PAIRS = 16  # whose gradients give the start

Basis = Float[np.ndarray, "width rank"]
Pair = tuple[Prompt, Prompt]


@dataclass(frozen=True, eq=False)
class Subspace:
    """What `jp.learn_subspace` found.

    Attributes:
        basis: Orthonormal columns that span the subspace, as `[width, rank]`.
        scores: On the held-out pairs, for each `swap`: the share of the metric's gap that is `restored`, with a 95%
            interval in `restored_low` and `restored_high`. The swaps are of the `learned` subspace, of `random` ones
            of its rank, and of the `full` activation. For each `pair`, `effect` is the metric's change, and `gap` the
            clean prompt's metric less the corrupt one's.
    """

    basis: Basis = field(repr=False)
    scores: xr.Dataset

    def __repr__(self) -> str:
        restored = {str(own.swap.item()): float(own) for own in self.scores.restored}
        return short_repr(self, f"rank {self.basis.shape[1]} in width {len(self.basis)}", restored=restored)


class Swap(NamedTuple):
    """One pair, ready for swaps at one place."""

    corrupt: Context
    group: Group
    differences: Float[np.ndarray, "token width"]  # at the group's tokens, clean less corrupt
    clean_value: float
    gradients: Gradients


@dataclass(frozen=True)
class Swapper:
    """Swaps at one site, layer and token group."""

    model: Model
    params: Params
    metric: MetricLike
    site: DirectionSite
    layer: int
    at: Selector
    cache: PrefixCache

    def prepared(self, pair: Pair) -> Swap:
        clean, corrupt = (on_host(Context(self.model, self.params, own, cache=self.cache)) for own in pair)
        group = align(clean.prompt, corrupt.prompt, self.at).group
        where: dict[str, Any] = {"at": self.at, "layers": self.layer, "per_token": True, "progress": False}
        values = collect(self.model, self.params, [clean.prompt, corrupt.prompt], self.site, **where).values[:, 0]
        differences = np.subtract(*np.split(values, 2))
        return Swap(
            corrupt, group, differences, Gradients(clean, self.metric).unedited, Gradients(corrupt, self.metric)
        )

    def learn(
        self, pairs: Sequence[Pair], rank: int, steps: int, learning_rate: float, seed: int, progress: bool | None
    ) -> Basis:
        order = training_order(len(pairs), steps, seed)
        prepared = functools.cache(lambda index: self.prepared(pairs[index]))
        first = [prepared(index) for index in dict.fromkeys(order[:_FIRST_PAIRS])]
        spanning = jnp.asarray(self._start(first, rank, seed))
        optimiser = optax.adam(optax.cosine_decay_schedule(learning_rate, steps))
        state = optimiser.init(spanning)
        with progress_bar("Learning", progress) as advance:
            for done, swap in enumerate(map(prepared, order), 1):
                by_position = _by_position(swap, swap.differences)
                value, slopes = self._slopes(swap, np.asarray(_projected(spanning, by_position)))
                loss_slope = np.clip(value - swap.clean_value, -1, 1)  # the Huber loss's derivative
                updates, state = optimiser.update(
                    _through_projection(spanning, by_position, loss_slope * slopes), state
                )
                spanning = optax.apply_updates(spanning, updates)
                advance(done, steps)
        return np.linalg.qr(np.asarray(spanning))[0]

    def _start(self, swaps: Sequence[Swap], rank: int, seed: int) -> Basis:
        """The directions that the metric reads most. A random start would need about as many steps as the width."""
        unswapped = (self._slopes(own, _by_position(own, 0 * own.differences))[1][own.group.positions] for own in swaps)
        slopes = np.concatenate(list(unswapped))
        if not slopes.any() or not any(own.differences.any() for own in swaps):
            raise InputError(
                f"No swap at layer {self.layer} and these tokens moves the metric, so there is nothing to learn. "
                "Choose tokens at which the prompts differ, and that the answer can still read."
            )
        directions = randomized_svd(slopes, min(rank, len(slopes)), random_state=seed)[2]
        others = np.random.default_rng(seed).standard_normal((rank - len(directions), width := slopes.shape[1]))
        return (np.linalg.qr(np.concatenate([directions, others]).T)[0] * width**0.5).astype(np.float32)

    def _slopes(self, swap: Swap, shift: Float[np.ndarray, "position width"]) -> tuple[float, np.ndarray]:
        value, slopes = swap.gradients(self._edit(swap, shift), "shift")
        return value, slopes.reshape(shift.shape)

    def score(self, pair: Pair, basis: Basis, seed: int) -> tuple[Float[np.ndarray, " swap"], float]:
        """The effects of `SWAPS`, and the gap."""
        swap = self.prepared(pair)
        random = np.linalg.qr(np.random.default_rng([seed, 1]).standard_normal((_RANDOM_DRAWS, *basis.shape)))[0]
        shifts = [*(swap.differences @ own @ own.T for own in (basis, *random)), swap.differences]
        edits = [self._edit(swap, _by_position(swap, own)) for own in shifts]
        with gathering():  # a corrupt prompt is meant to give another answer
            found = sweep(
                self.model, self.params, swap.corrupt.prompt, edits, self.metric, cache=self.cache, progress=False
            )
        effects = found.values
        return np.array([effects[0], effects[1:-1].mean(), effects[-1]]), swap.clean_value - float(found.baseline)

    def _edit(self, swap: Swap, shift: Float[np.ndarray, "position width"]) -> Edit:
        return affine(self.site, shift=shift, layers=self.layer, at=swap.group)


def learn_subspace(
    model: Model,
    params: Params,
    pairs: Iterable[Pair],
    held_out: Iterable[Pair],
    layer: int,
    rank: int = 1,
    metric: MetricLike = margin,
    *,
    at: Selector = "last",
    site: DirectionSite = "resid_post",
    groups: Groups | None = None,
    steps: int = STEPS,
    learning_rate: float = LEARNING_RATE,
    seed: int = 0,
    cache: PrefixCache | None = None,
    progress: bool | None = None,
) -> Subspace:
    """Learns the subspace whose swap from a clean prompt into a corrupt one brings back the clean prompt's metric.

    This is distributed alignment search. The loss is the Huber loss of the distance from the clean prompt's metric.
    The search starts from the directions in which the metric's gradient is largest on the first 16 pairs.
    A learned swap can work through directions that the model leaves unused, so trust it only as far as it generalises,
    and be wary of one that restores more than the full swap.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        pairs: The pairs of a clean and a corrupt prompt to learn on. The two have the same answers, as in
            `jp.sweep_patch`. Each step takes one pair.
        held_out: Other pairs, on which the subspace is scored.
        layer: The layer of the swap.
        rank: The subspace's dimension.
        metric: What the swap should restore. It must return one number, and cannot be `jp.kl` or `jp.flip`.
        at: The tokens to swap. They must be equally many in the two prompts, and are matched in their order.
        site: The site of the swap.
        groups: A name for each held-out pair, such as its picture's, for the intervals. By default, each is its own.
        steps: The number of gradient steps.
        learning_rate: Adam's first learning rate. It decays along a cosine.
        seed: The seed of the order of the pairs, the random subspaces and the intervals.
        cache: A `jp.PrefixCache`. Give it room for all pictures, or their prefixes are computed again and again.
        progress: Whether to show a progress bar. By default, it is shown only on a terminal.

    Returns:
        The subspace and its held-out scores.

    Example:
        ```python
        other = [processor("Where is it?", name, answers=["Left", "Right"]) for name in ("photo.jpg", "mirrored.jpg")]
        subspace = jp.learn_subspace(model, params, [(prompt, corrupt)], [other], layer=1, rank=2, steps=10)
        print(subspace.basis.shape, subspace.scores.restored.to_pandas())
        ```
    """
    if site not in DIRECTION_SITES:
        raise unknown("site for a subspace", site, DIRECTION_SITES)
    if np.ndim(layer) or isinstance(layer, slice) or layer is None:
        raise InputError(f"A subspace belongs to one layer, given as a whole number, not {layer!r}.")
    check_rank(rank, model.config.width)
    check_schedule(steps, learning_rate)
    check_gradient(metric, when_unedited=True)
    learning, scoring = _checked(pairs, "pairs", at), _checked(held_out, "held_out", at)
    if len(groups := np.arange(len(scoring)) if groups is None else groups) != len(scoring):
        raise InputError(f"There are {len(groups)} groups for {len(scoring)} held-out pairs. Give one for each.")
    if {_identity(own) for pair in learning for own in pair} & {_identity(own) for pair in scoring for own in pair}:
        note("Some held-out prompts are also learned on, so the subspace's score may be too high.")

    swapper = Swapper(model, params, metric, site, chosen_layers(model, layer)[0], at, cache or PrefixCache())
    basis = swapper.learn(learning, rank, steps, learning_rate, seed, progress)
    effects, gaps = map(np.array, zip(*(swapper.score(pair, basis, seed) for pair in scoring), strict=True))
    sizes = np.broadcast_to(np.abs(gaps)[:, None], effects.shape)
    restored, low, high = pooled_mean(effects * np.sign(gaps)[:, None], sizes, groups, seed)
    variables = {"restored": ("swap", restored), "restored_low": ("swap", low), "restored_high": ("swap", high)}
    of_pairs = {"effect": (("pair", "swap"), effects, {"ranked": 0}), "gap": ("pair", gaps)}
    notes = caveats(len(set(groups)), "The held-out pairs")
    return Subspace(basis, xr.Dataset({**variables, **of_pairs}, {"swap": list(SWAPS)}, {"notes": notes}))


def check_rank(rank: int, width: int) -> None:
    if not isinstance(rank, int | np.integer) or not 0 < rank < width:
        raise InputError(f"`rank` is {rank!r}. Give a whole number from 1 to {width - 1}.")


def _checked(pairs: Iterable[Pair], name: str, at: Selector) -> list[Pair]:
    listed = [] if isinstance(pairs, Prompt) else list(pairs)
    if not listed or not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in listed):
        raise InputError(f"`{name}` is a list of one or more pairs of a clean and a corrupt prompt.")
    for number, (clean, corrupt) in enumerate(listed):
        with located(f"Pair {number} of `{name}`: "):
            align(check_single(clean), check_single(corrupt), at)
            if clean.notes.answers != corrupt.notes.answers:
                raise InputError("The two prompts have different answers. Give both the clean prompt's, in one order.")
    return listed


def _identity(prompt: Prompt) -> Any:
    return prompt.notes.text, tuple(placed.digest for placed in prompt.notes.images)


def _by_position(swap: Swap, values: Float[np.ndarray, "token width"]) -> Float[np.ndarray, "position width"]:
    """One shape for groups of any size, so that nothing compiles anew."""
    placed = np.zeros((len(swap.group.mask), values.shape[1]), np.float32)
    placed[swap.group.positions] = values
    return placed


@jax.jit
def _projected(spanning: Float[Array, "width rank"], x: Float[Array, "token width"]) -> Float[Array, "token width"]:
    basis = jnp.linalg.qr(spanning)[0]
    return contract("tr,wr->tw", contract("tw,wr->tr", x, basis), basis)


@jax.jit
def _through_projection(
    spanning: Float[Array, "width rank"], x: Float[Array, "token width"], slopes: Float[Array, "token width"]
) -> Float[Array, "width rank"]:
    return jax.grad(lambda own: jnp.sum(_projected(own, x) * slopes))(spanning)
