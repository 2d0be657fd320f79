"""The sweep engine: many variants of one prompt, skipping exactly what an edit cannot change.

Variants that need the same suffix and have edits of one shape form a cohort, sorted by their first edited layer and
cut into tiles. A cohort's first variant is unedited: it is the baseline, and each tile joins from its state. So an
effect is the difference of two values that took the same compiled path.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxprobe.core.buckets import coarse_bucket, suffix_bucket
from jaxprobe.core.captures import Probe, as_probes
from jaxprobe.core.edits import Edit, affine
from jaxprobe.core.inputs import PADDING
from jaxprobe.core.mesh import DATA, MeshShape, put
from jaxprobe.core.metrics import Metric
from jaxprobe.core.progress import Advance
from jaxprobe.model.model import Model, Params
from jaxprobe.model.views import layer_weights
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.runs.memory import Plan, Room, free_bytes, halving_on_exhaustion, plan_tiles
from jaxprobe.sweeps import steps
from jaxprobe.sweeps.clean import Clean, PrefixCache, clean_pass, encode
from jaxprobe.sweeps.reach import Reach, reach

Variant = tuple[Edit, ...]


@dataclass(frozen=True)
class Cohort:
    indices: list[int]  # into the sweep's variants
    variants: list[Variant]  # the unedited one, then those of `indices`
    entries: list[int]  # the layer at which each of `variants` must join
    start: int
    count: int


@dataclass(frozen=True)
class Prepared:
    """A sweep after the vision tower and the clean pass."""

    model: Model
    params: Params
    encoded: Prompt
    metric: Metric
    fixed: Variant
    clean: Clean
    cohorts: list[Cohort]
    size: int

    def run(self, advance: Advance = lambda done, total: None) -> tuple[Any, Any]:
        """The baseline's metric, and each variant's difference from it along a new first axis."""
        layers = self.model.config.layers
        work = [cohort.count * sum(layers - entry for entry in cohort.entries) for cohort in self.cohorts]
        baseline, effects = None, None
        for index, cohort in enumerate(self.cohorts):

            def report(share: float, index: int = index) -> None:
                advance(sum(work[:index]) + round(share * work[index]), sum(work))

            values = halving_on_exhaustion(partial(self._run_cohort, cohort, report))
            if effects is None:
                baseline = jax.tree.map(lambda value: value[0], values)
                effects = jax.tree.map(lambda value: np.zeros((self.size, *value.shape[1:]), np.float32), values)
            for effect, value in zip(jax.tree.leaves(effects), jax.tree.leaves(values), strict=True):
                effect[cohort.indices] = value[1:] - value[0]
        return baseline, effects

    def _run_cohort(self, cohort: Cohort, report: Callable[[float], None], halvings: int) -> Any:
        config, probes = self.model.config, as_probes(self.metric.capture)
        inputs = self.encoded.inputs.replace(features=None)
        past = self.clean.cache if cohort.start else None
        shared = put(config.mesh, steps.Shared(inputs, np.int32(cohort.start), past, self.fixed, probes))
        unedited = steps.begin(cohort.count, shared.start, self.clean)
        held = sum(leaf.nbytes for leaf in jax.tree.leaves((unedited, cohort.variants[0])))
        room = Room(free_bytes(), MeshShape.of(config.mesh), jax.default_backend())
        plan = plan_tiles(config, cohort.entries, cohort.count, inputs.tokens.length, held, room, halvings)
        # The top layer's other positions feed nothing, unless a capture reads them.
        reads_only = not probes and 2 * len(inputs.scoring.reads) <= cohort.count

        entries = cohort.entries[:: plan.tile]
        joins = {entries[0]: unedited}  # the unedited state at each layer where a tile joins
        done, total = 0, sum(config.layers - entry for entry in entries)
        values, baseline = [], None
        for first in range(0, len(entries), plan.chunk):
            tiles = range(first, min(first + plan.chunk, len(entries)))
            edits = {tile: put(config.mesh, stack(cohort.variants, tile, plan), DATA) for tile in tiles}
            states: dict[int, steps.State] = {}
            for layer in range(entries[first], config.layers):
                if first == 0 and layer in entries and layer not in joins:
                    joins[layer] = steps.first_variant(config, states[0])
                weights, last = layer_weights(self.params, layer), reads_only and layer == config.layers - 1
                for tile in (tile for tile in tiles if entries[tile] <= layer):
                    if tile not in states:
                        states[tile] = steps.enter(config, layer, joins[layer], shared, edits[tile])
                    states[tile] = steps.advance(config, last, weights, layer, states[tile], shared, edits[tile])
                # Waiting on the first tile only keeps the device busy, and bounds what is queued.
                states[first].resid.block_until_ready()
                done += len(states)
                report(done / total)
            for tile in tiles:
                top = steps.scored_rows(reads_only, states.pop(tile), shared, self.clean.top)
                baseline = steps.first_variant(config, top) if baseline is None else baseline
                arguments = self.params, shared.inputs, shared.probes, self.metric.args, baseline, top
                values.append(steps.measure(config, self.metric.function, *arguments))
        size = len(cohort.variants)
        return jax.tree.map(lambda *parts: np.concatenate(parts, dtype=np.float32)[:size], *jax.device_get(values))


def prepare(
    model: Model,
    params: Params,
    prompt: Prompt,
    variants: Sequence[Variant],
    metric: Metric,
    fixed: Variant = (),
    cache: PrefixCache | None = None,
) -> Prepared:
    variants = jax.device_get(list(variants))
    _, probes = model.checked(prompt, (fixed, *variants), metric.capture)
    cohorts = cohorts_of(model, prompt, variants, probes)
    encoded = encode(model, params, prompt, cache)
    layer, position = cohorts[0].entries[0], min(cohort.start for cohort in cohorts)
    clean = clean_pass(model, params, encoded, fixed, probes, layer, position, cache)
    return Prepared(model, params, encoded, metric, fixed, clean, cohorts, len(variants))


def cohorts_of(model: Model, prompt: Prompt, variants: Sequence[Variant], probes: tuple[Probe, ...]) -> list[Cohort]:
    config, length = model.config, prompt.tokens.length
    end = int(np.sum(np.asarray(prompt.tokens.branch) != PADDING))
    defer = not any(probe.site == "resid_post" for probe in probes)
    reaches = {index: own for index, variant in enumerate(variants) if (own := reach(config, variant, defer))}
    if not reaches:  # only the baseline is left to compute
        return [Cohort([], [(affine("z", scale=1),)], [config.layers - 1], end - 1, 1)]

    longest = min(length, suffix_bucket(end - min(own.position for own in reaches.values())))
    members: dict[tuple[int, Hashable], list[tuple[Reach, int]]] = defaultdict(list)
    for index, own in reaches.items():
        leaves, structure = jax.tree.flatten(variants[index])
        shape = structure, tuple(leaf.shape for leaf in leaves)
        members[min(longest, coarse_bucket(end - own.position)), shape].append((own, index))

    first_layer = min(own.layer for own in reaches.values())
    cohorts = []
    for (count, _), ranked in members.items():
        ranked.sort()
        chosen = [variants[index] for _, index in ranked]
        unedited = tuple(edit.replace(active=np.zeros_like(edit.active)) for edit in chosen[0])
        start = min(length - count, *(each.position for each, _ in ranked))
        entries = [first_layer, *(each.layer for each, _ in ranked)]
        cohorts.append(Cohort([index for _, index in ranked], [unedited, *chosen], entries, start, count))
    return cohorts


def stack(variants: list[Variant], tile: int, plan: Plan) -> Variant:
    own = variants[tile * plan.tile : (tile + 1) * plan.tile]
    padded = own + own[-1:] * (plan.tile - len(own))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
