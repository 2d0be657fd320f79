"""Grounding does not always improve with a model's size. Give the other sizes as --also."""

from collections.abc import Sequence

from experiments import common
from experiments.sketch import grounding_setup as setup

PAPER = {
    "llava-1.5-7b": {"SPG": 0.43, "FS-COCO": 0.53},
    "llava-1.5-13b": {"SPG": 0.46, "FS-COCO": 0.61},
    "deepseek-vl-1.3b": {"SPG": 0.31},
    "deepseek-vl-7b": {"SPG": 0.23},
}


def main(argv: Sequence[str] | None = None) -> None:
    runs = list(setup.ground_all(setup.parser(__doc__, several=True, scenes=True).parse_args(argv)).values())
    rows = [
        (setup.label(run), setup.paper_figure(run, PAPER), setup.with_controls(run, "score", measure="pointing"))
        for run in runs
    ]
    common.show(
        f"Pointing accuracy ({setup.BRACKETS}). The paper's: LLaVA 0.43 to 0.46, DeepSeek-VL 0.31 to 0.23",
        rows,
        readings=setup.READINGS,
        differences=setup.differences(runs, list(PAPER)),
    )
    setup.print_verdicts(runs)


if __name__ == "__main__":
    common.run(main)
