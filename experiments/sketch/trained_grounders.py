"""The heads against CLIPSeg and GroupViT, whose heatmaps this makes through transformers. Needs PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxprobe as jp
from experiments import common
from experiments.sketch import grounding_setup as setup

CHECKPOINTS = {"clipseg": "CIDAS/clipseg-rd64-refined", "groupvit": "nvidia/groupvit-gcc-yfcc"}
PAPER = {
    ("SPG", "clipseg", "pointing"): "-0.10",
    ("FS-COCO", "clipseg", "pointing"): "-0.06",
    ("FS-COCO", "clipseg", "macc@0.1"): "+0.38",
}
IN_WORDS = {"pointing": "ahead", "macc@0.1": "ahead", "macc@0.3": "ahead in 3 of 4", "macc@0.5": "not significant"}


def save_heatmaps(kind: str, checkpoint: str, pictures: Sequence[Any], folder: Path) -> None:
    """Each target's logits, as `sketch ground --baseline` reads them."""
    import torch
    import transformers

    network, images = {
        "clipseg": (transformers.CLIPSegForImageSegmentation, transformers.ViTImageProcessorPil),
        "groupvit": (transformers.GroupViTModel, transformers.CLIPImageProcessorPil),
    }[kind]
    try:
        network, images = network.from_pretrained(checkpoint).eval(), images.from_pretrained(checkpoint)
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    except (OSError, ValueError) as error:
        raise jp.InputError(f"Cannot load {checkpoint}. Give its folder as --{kind}. {error}") from error
    for picture in pictures:
        square = picture.open().resize([max(picture.size)] * 2)  # or GroupViT's crop would lose the sides
        pixels = images(square, return_tensors="pt").pixel_values
        text = tokenizer([target.phrase for target in picture.targets], padding=True, return_tensors="pt")
        words = {"input_ids": text.input_ids, "attention_mask": text.attention_mask}
        with torch.no_grad():
            if kind == "clipseg":
                maps = network(pixel_values=pixels.expand(len(picture.targets), -1, -1, -1), **words).logits
            else:
                maps = network(pixel_values=pixels, output_segmentation=True, **words).segmentation_logits[0]
        (folder / picture.id).mkdir(parents=True, exist_ok=True)
        for target, heatmap in zip(picture.targets, maps.reshape(-1, *maps.shape[-2:]), strict=True):
            np.save(folder / f"{target.id}.npy", heatmap.float().numpy())


def main(argv: Sequence[str] | None = None) -> None:
    flags = setup.parser(__doc__)
    for kind, checkpoint in CHECKPOINTS.items():
        flags.add_argument(f"--{kind}", default=checkpoint, help="a hub id or a folder")
    flags.add_argument("--heatmaps", type=Path, default=Path("heatmaps"), help="the local folder to save them in")
    args = flags.parse_args(argv)
    (pictures,), baselines = setup.datasets(args), {kind: args.heatmaps / kind for kind in CHECKPOINTS}
    for kind, folder in baselines.items():
        save_heatmaps(kind, getattr(args, kind), pictures, folder)
    run = jp.sketch.rescore(setup.ground(args, common.load(args), pictures), baselines=baselines)
    dataset, rows = setup.DATASETS.get(run.attrs["data"]), []
    for kind in CHECKPOINTS:
        for measure, words in IN_WORDS.items():
            p = common.number(run.advantage_p.sel(rival=kind, measure=measure), 3)
            ours = f"{setup.figure(run, 'advantage', rival=kind, measure=measure)}, p = {p}"
            paper = PAPER.get((dataset, kind, measure), words) if dataset else None
            rows.append((f"{kind}: {measure}", paper, ours))
    common.show(
        "The heads' score less each trained grounder's, paired by question",
        rows,
        readings=[
            *setup.READINGS,
            f"The checkpoints are {args.clipseg} and {args.groupvit}, asked for 'the wing of the airplane'.",
            "Their logits are cut at the 80th percentile, as the heads' map is, and not blurred.",
        ],
        differences=setup.differences([run], [setup.BEST]),
    )
    setup.print_verdicts([run])


if __name__ == "__main__":
    common.run(main)
