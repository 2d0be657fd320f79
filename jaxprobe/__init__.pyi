from .checkpoints.convert import convert as convert
from .engine.prefix import PrefixCache as PrefixCache
from .errors import InputError as InputError, InputWarning as InputWarning
from .grounding.coco import read_coco as read_coco
from .hosted import HostedModel as HostedModel
from .interventions.captures import Capture as Capture, Outputs as Outputs
from .interventions.edits import (
    Edit as Edit,
    affine as affine,
    block as block,
    edit as edit,
    mask_heads as mask_heads,
    project_out as project_out,
    replace as replace,
    steer as steer,
)
from .interventions.groups import Group as Group
from .interventions.metrics import (
    Metric as Metric,
    PerPrompt as PerPrompt,
    accuracy as accuracy,
    choice_margin as choice_margin,
    contrast as contrast,
    flip as flip,
    kl as kl,
    logprob as logprob,
    margin as margin,
)
from .model.generate import Generation as Generation, generate as generate
from .model.load import load as load
from .model.model import Model as Model
from .prompts.geometry import CroppedWarning as CroppedWarning, Geometry as Geometry
from .prompts.packing import batch as batch
from .prompts.processor import Processor as Processor
from .prompts.prompt import Batch as Batch, Prompt as Prompt
from .reports.plots import plot as plot
from .representations.collecting import collect as collect
from .representations.dictionary import Dictionary as Dictionary, sweep_features as sweep_features
from .representations.probes import fit_probe as fit_probe
from .representations.subspaces import learn_subspace as learn_subspace
from .runs.cases import Case as Case
from .runs.evaluation import evaluate as evaluate
from .runs.examples import Example as Example
from .runs.folder import open_run as open_run
from .runs.reading import read_examples as read_examples
from .runs.statistics import summarise as summarise
from .runs.study import Study as Study
from .studies import overlays as overlays, relations as relations, sketch as sketch
from .studies.reporting import explore as explore, write_report as write_report
from .sweeps.artifacts import Direction as Direction, HeadSet as HeadSet
from .sweeps.attribution import attribution_map as attribution_map
from .sweeps.custom import sweep as sweep
from .sweeps.heads import sweep_head_set as sweep_head_set, sweep_heads as sweep_heads, sweep_layers as sweep_layers
from .sweeps.knockout import sweep_knockout as sweep_knockout
from .sweeps.learning import learn_direction as learn_direction, learn_head_mask as learn_head_mask
from .sweeps.lens import direct_effects as direct_effects, logit_lens as logit_lens
from .sweeps.means import mean_activations as mean_activations, mean_difference as mean_difference
from .sweeps.neurons import sweep_neurons as sweep_neurons
from .sweeps.patching import freeze_attention as freeze_attention, sweep_patch as sweep_patch
from .sweeps.paths import sweep_paths as sweep_paths
from .sweeps.steering import sweep_steer as sweep_steer

__version__: str
