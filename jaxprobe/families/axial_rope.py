"""The rope settings of towers that place patches by row and column."""

from collections.abc import Mapping
from typing import Any

from jaxprobe.families.settings import refuse_unknown, require


def read_axial_theta(tower: Mapping[str, Any]) -> float:
    rope = tower.get("rope_parameters") or {}
    require(rope, rope_type=("axial", "default"))
    refuse_unknown(rope, ("rope_type", "rope_theta"))
    return float(rope.get("rope_theta") or tower.get("rope_theta") or 10_000)
