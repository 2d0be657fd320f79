"""Pointing improves with the number of parts or objects."""

from collections.abc import Sequence

from experiments import common
from experiments.sketch import grounding_setup as setup

PAPER = {"SPG": {2: 0.34, 4: 0.42}, "FS-COCO": {1: 0.32, 7: 0.55}}


def main(argv: Sequence[str] | None = None) -> None:
    runs = list(setup.ground_all(setup.parser(__doc__, scenes=True).parse_args(argv)).values())
    rows = []
    for run in runs:
        paper = PAPER.get(setup.DATASETS.get(run.attrs["data"], ""), {})
        for count in run["count"].values.tolist():
            ours = setup.with_controls(run, "by_count", count=count, measure="pointing")
            name = f"{run.attrs['data']}: {count}, in {int(run.count_questions.sel(count=count))} questions"
            rows.append((name, paper.get(count), ours))
    common.show(
        f"Pointing accuracy by number of parts or objects ({setup.BRACKETS})",
        rows,
        readings=[
            *setup.READINGS,
            "Objects are counted by class. The paper's figures are taken as a mean of its models.",
        ],
        differences=setup.differences(runs, setup.MODELS),
    )
    setup.print_verdicts(runs)


if __name__ == "__main__":
    common.run(main)
