"""Frozen attention recovers parts and objects without any supervision."""

from collections.abc import Sequence

from experiments import common
from experiments.sketch import grounding_setup as setup

PAPER = {"SPG": {"pointing": 0.46, "macc@0.1": 0.73}, "FS-COCO": {"pointing": 0.61, "macc@0.1": 0.78}}


def main(argv: Sequence[str] | None = None) -> None:
    runs = list(setup.ground_all(setup.parser(__doc__, scenes=True).parse_args(argv)).values())
    rows = []
    for run in runs:
        for measure in ("pointing", "macc@0.1"):
            paper = PAPER.get(setup.DATASETS.get(run.attrs["data"], ""), {}).get(measure)
            rows.append(
                (f"{run.attrs['data']}: {measure}", paper, setup.figure(run, "score", source="heads", measure=measure))
            )
            rows += [(f"  {rival}", None, run.score.sel(source=rival, measure=measure)) for rival in run.rival.values]
    common.show(
        "Grounding from three heads, and its controls",
        rows,
        readings=setup.READINGS,
        differences=setup.differences(runs, [setup.BEST]),
    )
    setup.print_verdicts(runs)


if __name__ == "__main__":
    common.run(main)
