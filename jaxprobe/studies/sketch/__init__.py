"""`jp.sketch`: part order and grounding. No module here may share its name with a public name."""

from jaxprobe.core.lazy import lazy_names

_MODULES = {
    "datasets.sketches": ("Sketch", "read_sketches"),
    "datasets.sketch_drawing": ("draw_sketch", "part_mask"),
    "datasets.sketch_scenes": ("compose_scenes",),
    "datasets.targets": ("read_targets",),
    "studies.sketch.conventions": ("consensus",),
    "studies.sketch.order_metrics": ("order_scores",),
    "studies.sketch.order_parsing": ("parse_order",),
    "studies.sketch.ordering": ("order", "order_hosted"),
    "studies.sketch.grounding": ("ground", "rescore"),
    "studies.sketch.bands": ("band",),
    "studies.sketch.sides": ("ablate",),
    "studies.sketch.locating": ("locate",),
}
__all__, __getattr__, __dir__ = lazy_names(__name__, _MODULES)
