"""A sweep's steps, compiled for any devices from shapes alone, with what each asks of a device."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxprobe as jp
from jaxprobe.core.inputs import Inputs
from jaxprobe.core.mesh import DATA, MeshShape, parameter_spec
from jaxprobe.core.metrics import as_metric
from jaxprobe.families.family import Family
from jaxprobe.model.footprint import Footprint
from jaxprobe.model.model import Model, Params
from jaxprobe.model.views import copy_layer
from jaxprobe.nn.decoder import Decoder
from jaxprobe.nn.network import Network
from jaxprobe.prompts.overlapping_crops import Crops
from jaxprobe.prompts.packing import pack
from jaxprobe.prompts.prompt import Prompt
from jaxprobe.runs.memory import Plan, Room, plan_tiles
from jaxprobe.sweeps import clean, engine, steps

# One model for each kind of tower, and the leading sizes of its input for a picture at its default settings.
PICTURES = {
    "llava-1.5-13b-hf": {"views": (1,), "order": (576,)},
    "llava-v1.6-mistral-7b-hf": {"views": (5,), "order": (2928,)},
    "deepseek-vl-1.3b-chat": ((1,),),
    "deepseek-vl-7b-chat": ((1,), (1,)),
    "Qwen2.5-VL-7B-Instruct": (27, 37),
    "pixtral-12b": (3, 768, 1024),
    "InternVL3_5-14B-HF": (13,),
    "Molmo-7B-D-0924": Crops((13,), (13,), (1200,)),
    "SmolVLM-500M-Instruct": (13,),
}


def usual_pixels(name: str, family: Family) -> Any:
    def grown(leaf: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
        return np.zeros(leading + leaf.shape[len(leading) :], leaf.dtype)

    return jax.tree.map(grown, family.example_pixels(), PICTURES[name])


@dataclass
class Rehearsal:
    footprint: Footprint
    mesh: Mesh
    compiled: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.config = replace(self.footprint.config, mesh=self.mesh)
        self.parts = MeshShape.of(self.mesh).model
        leaves = {
            path: self._shaped(shape, self.footprint.dtype, parameter_spec(path, shape, self.parts))
            for path, shape in self.footprint.shapes.items()
        }
        self.params: Params = {"params": unflatten_dict(leaves, sep="/")}
        self.weight_bytes = bytes_on_a_device(self.params)

    def network(self, vision: Any = None) -> Network:
        return Network(Decoder(self.config), vision)

    def run(self, name: str, function: Any, *arguments: Any) -> Any:
        """Compile in place of calling. Returns the outputs' shapes, laid out as the compiler chose."""
        compiled = self.compiled[name] = function.lower(*arguments).compile()
        return jax.tree.map(
            lambda info, sharding: jax.ShapeDtypeStruct(info.shape, info.dtype, sharding=sharding),
            compiled.out_info,
            compiled.output_shardings,
        )

    def put(self, tree: Any, *axes: str) -> Any:
        return jax.tree.map(lambda leaf: self._shaped(np.shape(leaf), leaf.dtype, PartitionSpec(*axes)), tree)

    def sweep(self, kind: str, room: Room) -> Plan:
        """The steps that `Prepared.run` takes for a sweep of heads, or of residuals patched, at all tokens."""
        config, params, run, length = self.config, self.params, self.run, self.footprint.tokens
        tokens, scoring = pack([1] * length, [[2], [3]], False, np.zeros(0, int), [], config.position_axes)
        prompt, resid = Prompt(Inputs(tokens, scoring)), np.zeros((length, config.width), np.float32)
        layers = range(config.layers)
        if kind == "heads":
            cells = [(layer, head) for layer in layers for head in range(config.heads)]
            edits = [jp.replace("z", resid[:1, :1], layers=layer, heads=head, at=prompt.all) for layer, head in cells]
        else:
            edits = [jp.replace("resid_post", resid, layers=layer, at=prompt.all) for layer in layers for _ in range(3)]
        (cohort,) = engine.cohorts_of(Model(self.network()), prompt, [(edit,) for edit in edits], ())
        held = resid.nbytes + sum(leaf.nbytes for leaf in jax.tree.leaves(cohort.variants[0]))
        plan = plan_tiles(config, cohort.entries, cohort.count, length, held, room, 0)

        inputs, index = self.put(prompt.inputs), self.put(np.int32(0))
        encoded = inputs.replace(features=self.put(resid))
        first = run("clean pass", clean._clean, config, length, params, encoded, (), (), index, None)
        shared = steps.Shared(inputs, index, None, (), ())
        tile = self.put(engine.stack(cohort.variants, 0, plan), DATA)
        weights = run("take a layer", copy_layer, params["params"]["decoder"]["layers"], index)
        entered = run(
            "enter", steps.enter, config, index, run("begin", steps.begin, length, index, first), shared, tile
        )
        state = run("layer", steps.advance, config, False, weights, index, entered, shared, tile)
        state = run("top layer", steps.advance, config, True, weights, index, state, shared, tile)
        top = run("scored rows", steps.scored_rows, True, state, shared, first.top)
        baseline, metric = run("baseline", steps.first_variant, config, top), as_metric(jp.margin, prompt)
        run("measure", steps.measure, config, metric.function, params, inputs, (), metric.args, baseline, top)
        self.clean_bytes, self.tile_bytes = bytes_on_a_device((first, encoded)), bytes_on_a_device((entered, tile))
        return Plan(plan.tile, min(plan.chunk, -(-len(cohort.variants) // plan.tile)))

    def new_bytes(self, name: str) -> int:
        """Temporaries and outputs."""
        memory = self.compiled[name].memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes

    def step_bytes(self) -> int:
        """All that is held beside the weights while one tile passes one layer."""
        return (
            self.clean_bytes + self.compiled["layer"].memory_analysis().argument_size_in_bytes + self.new_bytes("layer")
        )

    def peak_bytes(self, plan: Plan) -> int:
        """Beside the weights, in the hungriest step, with the rest of a chunk waiting."""
        others = max(self.clean_bytes + self.tile_bytes + self.new_bytes(name) for name in self.compiled)
        return max(self.step_bytes(), others) + (plan.chunk - 1) * self.tile_bytes

    def gathered_weights(self) -> list[str]:
        """The all-gathers, in any step, whose result has the shape of a split matrix or of a stack of them."""
        matrices = set()
        for path, shape in self.footprint.shapes.items():
            if any(parameter_spec(path, shape, self.parts)):
                matrices |= {math.prod(shape), math.prod(shape[path.startswith("decoder/layers/") :])}
        element = {2: "bf16", 4: "f32"}[self.footprint.dtype.itemsize]
        found = []
        for name, compiled in self.compiled.items():
            for result in re.findall(r"= (.*?) all-gather(?:-start)?\(", compiled.as_text()):
                for sizes in re.findall(rf"(?:{element}|f32|u16)\[([0-9,]+)\]", result):
                    dims = list(map(int, sizes.split(",")))
                    if math.prod(dims) in matrices and self.footprint.tokens not in dims:
                        found.append(f"{name}: {dims}")
        return found

    def _shaped(self, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec))


def bytes_on_a_device(tree: Any) -> int:
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
