"""Intervals and tests that treat each group of examples as one observation, as a cluster bootstrap does.

There is one method, a symmetric studentised bootstrap. `summarise` applies it to means, `pooled_mean` to means to which
each example adds its own number of values, and `statistic_interval` to any other statistic, such as an AUROC.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.special
from jaxtyping import Bool, Float, Int, Shaped

from jaxprobe.errors import InputError
from jaxprobe.runs import skew
from jaxprobe.util.notes import note
from jaxprobe.util.text import short_repr

MIN_GROUPS = 10
ALPHA = 0.05
_FEW_GROUPS = 30  # below which a result carries a caveat
_DRAWS = 1999  # so that ALPHA * (_DRAWS + 1) is a whole number
_RANK = _DRAWS - round(ALPHA * (_DRAWS + 1))
_JACKKNIFE_BLOCKS = 200  # the most times that a statistic is computed again
_FEW_CARRIERS = 3  # groups that carry a cell's variance
_BLOCK = 2_000_000  # numbers in one temporary array
# A resample that misses a cell's only outlier has next to no spread, and would make its interval boundless.
_LEAST_RELATIVE_ERROR = 0.25

Groups = Sequence[str] | Sequence[int] | np.ndarray
Limits = tuple[float, float]
RATE, CHANGE_OF_RATE, UNBOUNDED = (0, 1), (-1, 1), (-np.inf, np.inf)


class Summary(NamedTuple):
    """Statistics of each cell. With fewer than 10 groups, the interval and the p-value are NaN.

    Attributes:
        mean: The mean over the examples.
        low: The lower end of its 95% interval.
        high: The upper end.
        p_adjusted: The p-value of the test against zero, corrected for the number of cells.
        significant: Whether the cell passes that test at the level 0.05.
    """

    mean: Float[np.ndarray, "*cells"]
    low: Float[np.ndarray, "*cells"]
    high: Float[np.ndarray, "*cells"]
    p_adjusted: Float[np.ndarray, "*cells"]
    significant: Bool[np.ndarray, "*cells"]

    def __repr__(self) -> str:
        if np.ndim(self.mean):
            return short_repr(self, f"{np.sum(self.significant)} of {self.mean.size} significant", mean=self.mean)
        return short_repr(self, **{name: np.asarray(value).item() for name, value in self._asdict().items()})


def summarise(
    values: Shaped[np.ndarray, "example *cells"], groups: Groups, seed: int = 0, *, limits: Limits | None = None
) -> Summary:
    """Gives the mean over examples, its 95% interval, and a test against zero corrected for the number of cells.

    The interval is a symmetric studentised bootstrap over groups. The test compares each cell with the largest
    statistic of any cell, both over those resamples and over sign flips of whole groups, and keeps the larger
    p-value. With fewer than 100 groups and noise that may be skewed, the statistic must also be rare under log-normal
    noise. A cell with a non-finite value gets neither. Inside a study, `Study.summarise` does this with labels.

    Args:
        values: One number, or one array of cells, for each example.
        groups: A label for each example. Examples with the same label, such as a picture's, are not independent.
        seed: The seed of the resamples.
        limits: The least and the greatest possible value, within which the interval then lies. Values that are all 0
            or 1 are taken for a rate.

    Returns:
        The `mean`, `low`, `high`, `p_adjusted` and `significant` of each cell. With fewer than 10 groups, the
        interval and the p-value are NaN.

    Example:
        ```python
        scores = np.random.default_rng(0).normal(size=40)
        found = jp.summarise(scores, groups=np.arange(40) // 2)
        print(found.mean, found.low, found.high)
        ```
    """
    values = np.asarray(values)
    if values.ndim == 0 or len(values) == 0 or len(values) != len(groups):
        raise InputError(f"Got values of shape {values.shape} and {len(groups)} group labels. Give one per example.")
    _, group_of, sizes = np.unique(np.asarray(groups), return_inverse=True, return_counts=True)
    table = values.reshape(len(values), math.prod(values.shape[1:]))
    mean = table.mean(axis=0, dtype=np.float64)
    radius, p_adjusted = np.full((2, len(mean)), np.nan)
    if len(sizes) >= MIN_GROUPS:
        counts, signs = _draws(len(sizes), seed)
        membership = scipy.sparse.csr_array((np.ones(len(table)), (group_of, np.arange(len(table)))))
        usable = np.flatnonzero(np.isfinite(mean))
        tests, (skews, carriers) = (_MaxTest(len(mean)), _MaxTest(len(mean))), np.full((2, len(mean)), np.nan)
        for block in _blocks(len(usable), max(len(table), _DRAWS)):
            cells = usable[block]
            sums = membership @ table[:, cells].astype(np.float64)
            error, resampled = _bootstrap(sums, sizes, counts)
            radius[cells] = _radius(error, resampled)
            residuals = np.where(error > 0, sums - sizes[:, None] * mean[cells], 0)
            with np.errstate(divide="ignore", invalid="ignore"):  # a constant cell has no error
                tests[0].add(cells, np.nan_to_num(np.abs(mean[cells]) / error), resampled)
                carriers[cells] = (residuals**2).sum(0) ** 2 / ((residuals**2) ** 2).sum(0)
            tests[1].add(cells, *_sign_flips(sums, signs))
            skews[cells] = skew.skewness(residuals)
        # Sign flips are exact for symmetric noise but too bold for skewed noise, where the bootstrap holds better.
        p_adjusted[usable] = np.maximum(*(test.p_values() for test in tests))[usable]
        p_adjusted = _wary_of_skew(p_adjusted, tests[0].observed, skews, len(sizes))
        _note_rare_effects(carriers, len(sizes))
    if limits is None:
        limits = (
            RATE if values.dtype == bool or (table.max(initial=0) == 1 and np.isin(table, RATE).all()) else UNBOUNDED
        )
    interval = _within_binomial(mean, *_interval(mean, radius, limits, len(sizes)), limits, sizes)
    results = (mean, *interval, p_adjusted, p_adjusted <= ALPHA)
    return Summary(*(result.reshape(values.shape[1:]) for result in results))


def with_error(found: Summary, error: Float[np.ndarray, "*cells"]) -> Summary:
    """For means that have a further standard `error`, which the examples' own scatter need not show."""
    z = scipy.special.ndtri(1 - ALPHA / 2)
    below, above = (np.hypot(end - found.mean, z * error) for end in (found.low, found.high))
    with np.errstate(divide="ignore", invalid="ignore"):
        chance = error.size * 2 * scipy.special.ndtr(-z * np.abs(found.mean) / np.maximum(below, above))
    p_adjusted = np.where(error > 0, np.maximum(found.p_adjusted, np.minimum(chance, 1)), found.p_adjusted)
    return Summary(found.mean, found.mean - below, found.mean + above, p_adjusted, p_adjusted <= ALPHA)


def pooled_mean(
    totals: Float[np.ndarray, "example cell"],
    counts: Float[np.ndarray, "example cell"],
    groups: Groups,
    seed: int = 0,
    limits: Limits = UNBOUNDED,
) -> Float[np.ndarray, "3 cell"]:
    """Each cell's mean, and the two ends of its 95% interval over groups.

    An example adds `counts` values, whose sum is `totals`. A cell resamples only the groups that add to it, and has
    no interval if those are fewer than `MIN_GROUPS`.
    """
    _, group_of = np.unique(np.asarray(groups), return_inverse=True)
    membership = scipy.sparse.csr_array((np.ones(len(group_of)), (group_of, np.arange(len(group_of)))))
    totals, counts = membership @ totals, membership @ counts
    result = np.full((3, totals.shape[1]), np.nan)
    patterns, pattern_of = np.unique(counts.T, axis=0, return_inverse=True)
    for pattern, sizes in enumerate(patterns):
        cells, adding = np.flatnonzero(pattern_of.ravel() == pattern), sizes > 0
        if adding.any():
            mean, low, high = _with_interval(totals[adding][:, cells], sizes[adding], seed, limits)
            result[:, cells] = mean, *_within_binomial(mean, low, high, limits, sizes[adding])
    return result


def statistic_interval(
    statistic: Callable[[Int[np.ndarray, " row"]], Sequence[float]],
    groups: Groups,
    seed: int = 0,
    limits: Limits = UNBOUNDED,
) -> Float[np.ndarray, "3 cell"]:
    """A statistic's values on all examples, and the two ends of their 95% intervals over groups.

    `statistic` takes the indices of some examples. Leaving out each group in turn gives that group's jackknife
    pseudo-value, and those are resampled like any values. A value that needs one particular group has no interval.
    """
    _, group_of = np.unique(np.asarray(groups), return_inverse=True)
    block_of, everything = group_of % _JACKKNIFE_BLOCKS, np.arange(len(group_of))
    observed, count = np.asarray(statistic(everything), float), block_of.max() + 1
    result = np.stack([observed, *np.full((2, len(observed)), np.nan)])
    if count >= MIN_GROUPS:
        without = np.array([statistic(everything[block_of != block]) for block in range(count)])
        usable = np.isfinite(without).all(0)
        pseudo = observed[usable] + (count - 1) * (without.mean(0) - without)[:, usable]
        result[1:, usable] = _with_interval(pseudo, np.ones(count), seed, limits)[1:]
    return result


def _with_interval(
    sums: Float[np.ndarray, "group cell"], sizes: Float[np.ndarray, " group"], seed: int, limits: Limits
) -> Float[np.ndarray, "3 cell"]:
    mean, radius = sums.sum(0) / sizes.sum(), np.full(sums.shape[1], np.nan)
    if len(sizes) >= MIN_GROUPS:
        radius = _radius(*_bootstrap(sums, sizes, _draws(len(sizes), seed)[0]))
    return np.stack([mean, *_interval(mean, radius, limits, len(sizes))])


def _radius(error: Float[np.ndarray, " cell"], resampled: Float[np.ndarray, "draw cell"]) -> Float[np.ndarray, " cell"]:
    return error * np.partition(resampled, _RANK, axis=0)[_RANK]


def _interval(
    mean: Float[np.ndarray, " cell"], radius: Float[np.ndarray, " cell"], limits: Limits, groups: int
) -> tuple[np.ndarray, np.ndarray]:
    low, high = mean - radius, mean + radius
    if np.isfinite(limits).all():
        # That all groups agree does not make it certain: this share of others could have been missed.
        missed = 1 - (ALPHA / 2) ** (1 / groups)
        low, high = (
            np.where(radius == 0, mean + missed * (limit - mean), own)
            for limit, own in zip(limits, (low, high), strict=True)
        )
    return np.clip(low, *limits), np.clip(high, *limits)


def _within_binomial(
    mean: np.ndarray, low: np.ndarray, high: np.ndarray, limits: Limits, sizes: Shaped[np.ndarray, " group"]
) -> tuple[np.ndarray, np.ndarray]:
    """Bounded values scatter most if each group is all or nothing, so Clopper and Pearson's interval is wide enough.

    The bootstrap's alone can be far wider, because some resamples of a rate near 0 or 1 have no spread.
    """
    if not np.isfinite(limits).all():
        return low, high
    groups, span = sizes.sum() ** 2 / (sizes**2).sum(), limits[1] - limits[0]  # Kish's effective number
    events = groups * np.clip((mean - limits[0]) / span, 0, 1)
    least = np.nan_to_num(scipy.special.betaincinv(events, groups - events + 1, ALPHA / 2))
    most = np.nan_to_num(scipy.special.betaincinv(events + 1, groups - events, 1 - ALPHA / 2), nan=1)
    return np.maximum(low, limits[0] + span * least), np.minimum(high, limits[0] + span * most)


def _wary_of_skew(
    p_adjusted: Float[np.ndarray, " cell"],
    t: Float[np.ndarray, " cell"],
    skews: Float[np.ndarray, " cell"],
    groups: int,
) -> Float[np.ndarray, " cell"]:
    if groups >= skew.MANY_GROUPS or skew.looks_symmetric(skews, groups):
        return p_adjusted
    wary = np.maximum(p_adjusted, skew.p_if_skewed(t, groups, max(1, np.isfinite(skews).sum())))
    if withheld := np.sum((p_adjusted <= ALPHA) & (wary > ALPHA)):
        note(
            f"The verdict is withheld for {withheld} of the cells. They would be significant under symmetric "
            f"noise, but this noise may be skewed, and with {groups} groups it would then often give as much. "
            "Add examples.",
            "withheld",
        )
    return wary


def _note_rare_effects(carriers: Float[np.ndarray, " cell"], groups: int) -> None:
    """With few groups, `caveats` says as much."""
    if groups >= _FEW_GROUPS and (rare := np.sum(carriers < _FEW_CARRIERS)):
        note(
            f"In {rare} of {len(carriers)} cells, one or two groups carry most of the variation. Where effects "
            "are rare and large, intervals can be too narrow and tests too bold, however many examples there are.",
            "rare effects",
        )


def split_groups(groups: Groups, seed: int = 0) -> tuple[Int[np.ndarray, " selection"], Int[np.ndarray, " held_out"]]:
    """The indices of the examples to choose on and of those to score on. Each side gets half of the groups."""
    names, group_of = np.unique(np.asarray(groups), return_inverse=True)
    if len(names) < 2:
        raise InputError(
            f"Choosing on some examples and scoring on others needs 2 groups or more, and there are {len(names)}. "
            "Add examples with other images, or set their `group`."
        )
    selected = np.random.default_rng(seed).permutation(len(names))[group_of] < len(names) // 2
    return np.flatnonzero(selected), np.flatnonzero(~selected)


class _MaxTest:
    """Compares each cell's statistic with the largest one of any cell in each draw, gathered block by block."""

    def __init__(self, cell_count: int) -> None:
        self.observed, self.largest = np.zeros(cell_count), np.zeros(_DRAWS)

    def add(
        self,
        cells: Int[np.ndarray, " cell"],
        observed: Float[np.ndarray, " cell"],
        drawn: Float[np.ndarray, "draw cell"],
    ) -> None:
        self.observed[cells] = observed
        self.largest = np.maximum(self.largest, drawn.max(axis=1))

    def p_values(self) -> Float[np.ndarray, " cell"]:
        smaller = np.searchsorted(np.sort(self.largest), self.observed * (1 - 1e-9))  # rounding must not break ties
        return (1 + _DRAWS - smaller) / (1 + _DRAWS)


def _resample(rng: np.random.Generator, group_count: int, draws: int) -> Int[np.ndarray, "draw group"]:
    """How often each resample holds each group."""
    counts = np.empty((draws, group_count), np.int8)
    for block in _blocks(draws, group_count):
        counts[block] = rng.multinomial(group_count, np.full(group_count, 1 / group_count), len(counts[block]))
    return counts


def _draws(group_count: int, seed: int) -> tuple[Int[np.ndarray, "draw group"], Int[np.ndarray, "draw group"]]:
    """The resamples, and for each a sign for each group. All cells share them."""
    rng = np.random.default_rng(seed)
    counts = _resample(rng, group_count, _DRAWS)
    return counts, 2 * rng.integers(2, size=counts.shape, dtype=np.int8) - 1


def _bootstrap(
    sums: Float[np.ndarray, "group cell"], sizes: Int[np.ndarray, " group"], counts: Int[np.ndarray, "draw group"]
) -> tuple[Float[np.ndarray, " cell"], Float[np.ndarray, "draw cell"]]:
    """The standard error of each mean, and the size of its t statistic in each resample."""
    n = sizes.astype(np.float64)
    mean = sums.sum(axis=0) / n.sum()
    residuals = sums - n[:, None] * mean
    residuals[np.abs(residuals) <= 1e-10 * np.abs(sums)] = 0  # or a constant cell's rounding would pass for noise
    squares, products = residuals**2, n[:, None] * residuals

    def shift_and_error(weights: Float[np.ndarray, "draw group"]) -> tuple[np.ndarray, np.ndarray]:
        # The jackknife error, which stays honest when one group is much larger than the rest:
        # the sum over groups of ((residual - n * shift) / (total - n))², expanded into matrix products.
        total = (weights @ n)[:, None]
        shift = weights @ residuals / total
        share = weights / np.maximum(total - n, 1) ** 2
        variance = share @ squares - 2 * shift * (share @ products) + shift**2 * (share @ n**2)[:, None]
        return shift, np.sqrt(np.maximum(variance, 0))

    error = shift_and_error(np.ones((1, len(n))))[1][0]
    least_error = np.where(error > 0, _LEAST_RELATIVE_ERROR * error, 1)
    statistics = np.empty((_DRAWS, len(mean)))
    for block in _blocks(_DRAWS, len(n)):
        shift, resampled_error = shift_and_error(counts[block].astype(np.float64))
        statistics[block] = np.abs(shift) / np.maximum(resampled_error, least_error)
    return error, statistics


def _sign_flips(
    sums: Float[np.ndarray, "group cell"], signs: Int[np.ndarray, "draw group"]
) -> tuple[Float[np.ndarray, " cell"], Float[np.ndarray, "draw cell"]]:
    """Each cell's statistic as observed and under each flip. It ranks cells as the t statistic does."""
    norms = np.linalg.norm(sums, axis=0)
    unit = sums / np.where(norms > 0, norms, 1)
    flipped = [signs[block].astype(np.float64) @ unit for block in _blocks(_DRAWS, len(sums))]
    return np.abs(unit.sum(axis=0)), np.abs(np.concatenate(flipped))


def _blocks(count: int, numbers_each: int) -> Iterator[slice]:
    step = max(1, _BLOCK // numbers_each)
    return (slice(start, start + step) for start in range(0, count, step))


def caveats(groups: int, of: str = "The examples") -> list[str]:
    """The note that a result needs if it rests on few groups."""
    if groups < MIN_GROUPS:
        counted = f"{groups} independent group{'s' * (groups != 1)}"
        return [f"{of} fall into {counted}. An interval needs {MIN_GROUPS}, so none is given."]
    if groups < _FEW_GROUPS:
        return [
            f"{of} fall into {groups} groups. Below {_FEW_GROUPS}, skewed effects get intervals that are too narrow."
        ]
    return []
