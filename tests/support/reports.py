"""Run folders with planted results, and what their pages say."""

import numpy as np
import xarray as xr
from bs4 import BeautifulSoup
from PIL import Image, ImageDraw

from jaxprobe.reports.report import write_report
from jaxprobe.runs.folder import RunFolder
from jaxprobe.runs.viewing import thumbnails_of
from jaxprobe.runs.views import View

CELL = ("layer", "head")
MARGIN = {"long_name": "change in margin", "metric": "margin"}
TOKENS = ["User", *["<image>"] * 4, " cat", "\n", ":"]


def report(folder, dataset, views=(), identity=None, pictures=None, command="sweep heads"):
    with RunFolder.claim(folder, command, identity or {"seed": 0}, {"model": "tiny"}) as run:
        run.finish(dataset, views, thumbnails_of(pictures or {}))
    return write_report(folder)


def opening(path):
    """The text of a report's first sentences, without its notes."""
    page = BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")
    return " ".join(own.get_text() for own in page.select(".opening"))


def heads_result():
    effect = np.random.default_rng(0).normal(0, 0.1, (30, 9))
    effect[20, 3], effect[10, 1], effect[4, 7], effect[0, 0] = -1.25, 1, 0.75, np.nan
    significant = np.isin(effect, [-1.25, 0.75])
    curve = np.array([[-1, -1.5, -3], [-0.1, 0.1, -0.25], [0, 0.2, 0.5]])
    return xr.Dataset(
        {
            "effect": (CELL, effect, MARGIN),
            "low": (CELL, effect - 0.25),
            "high": (CELL[::-1], effect.T + 0.5),
            "p_adjusted": (CELL, np.where(significant, 0.01, 0.5)),
            "significant": (CELL, significant),
            "curve": (("set", "k"), curve, MARGIN | {"long_name": "change in margin, ablating the first k heads"}),
            "curve_low": (("set", "k"), curve - 0.5),
            "curve_high": (("set", "k"), curve + 0.5),
            "controls": (("control", "draw", "k"), curve[1:, None] + [[-0.1], [0.1]]),
            "baseline": 2.5,
            "baseline_low": 2.25,
            "baseline_high": 2.75,
            "examples": 40,
            "groups": 40,
        },
        {"set": ["chosen", "random", "same_layer"], "control": ["random", "same_layer"], "k": [1, 2, 10]},
    )


def planted_view(tokens=TOKENS, label="cat"):
    """Four image tokens. From the last token, head 20.3 puts 80% on the picture, and head 4.7 only 0.2%."""
    picture = Image.new("RGB", (400, 300), "skyblue")
    ImageDraw.Draw(picture).ellipse((40, 160, 160, 280), "red")
    attention = np.zeros((2, 3, 8), np.float32)
    attention[:, :2, 0] = 1
    attention[0, 0] = 0.75, 0, 0.25, 0, 0, 0, 0, 0
    attention[0, 2] = 0.05, 0.1, 0, 0.7, 0, 0.15, 0, 0
    attention[1, 2] = 0.998, 0, 0, 0.002, 0, 0, 0, 0
    dims = ("inspected", "query", "sign", "rank")
    arrays = {
        "position": ("cell", [1, 2, 3, 4]),
        "picture": ("cell", [0] * 4),
        "in_thumbnail": ("cell", [False] * 4),
        "rectangle": (("cell", "edge"), [[x, y, x + 0.5, y + 0.5] for y in (0, 0.5) for x in (0, 0.5)]),
        "heads": (("inspected", "index"), [[20, 3], [4, 7]]),
        "attention": (("inspected", "query", "key"), attention),
        "written_token": (dims, np.broadcast_to([[tokens[-3]], [" Right"]], (2, 3, 2, 1))),
        "written_logit": (dims, np.arange(1, 7).reshape(2, 3, 1, 1) * [[0.5], [-0.25]]),
    }
    overlays = {"attention 20.3": np.kron([[0.125, 0.25, np.nan], [0.5, 0, 0]], np.ones((150, 100)))}
    return View(
        label, tokens, [" Left"], [picture], [picture], overlays, arrays=xr.Dataset(arrays, {"query": [5, 6, 7]})
    )


def patching_result(direction="denoise"):
    effect = np.array([[4, 3, 0, 0], [0, 1, 2, 5.0]]) * (1 if direction == "denoise" else -1)
    dims, unpatched = ("group", "layer"), -1.0 if direction == "denoise" else 3.0
    return xr.Dataset(
        {
            "clean": 3.0,
            "corrupt": -1.0,
            "patched": (dims, unpatched + effect, MARGIN | {"long_name": "patched margin"}),
            "effect": (dims, effect, MARGIN),
        },
        {"group": ["image", "last"], "layer": [0, 1, 2, 3]},
    )
