"""Choosing heads within the band does as well as choosing anywhere, or better. Give more models as --also."""

from collections.abc import Sequence

import jaxprobe as jp
from experiments import common
from experiments.sketch import grounding_setup as setup

PAPER = {"llava-1.5-7b": {"SPG": "+0.08", "FS-COCO": "+0.09"}}


def main(argv: Sequence[str] | None = None) -> None:
    runs = setup.ground_all(setup.parser(__doc__, several=True, scenes=True).parse_args(argv))
    found = jp.sketch.band(list(runs))
    common.show(
        "Gain in mAcc@0.1 from choosing heads within the band",
        [
            (
                f"{setup.label(run)}, band {found.prior.sel(run=name).item() or 'none'}",
                setup.paper_figure(run, PAPER) or "0 or more",
                setup.figure(found, "prior_gain", run=name, measure="macc@0.1"),
            )
            for name, run in zip(found.run.values, runs.values(), strict=True)
        ],
        readings=[
            *setup.READINGS,
            setup.DEPTH,
            "A lineage that the paper lacks takes its band from the heads that were chosen on the other dataset.",
        ],
        differences=setup.differences(list(runs.values()), setup.MODELS),
    )
    setup.print_verdicts(runs.values())


if __name__ == "__main__":
    common.run(main)
