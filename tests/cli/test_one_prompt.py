import sys
from pathlib import Path

import numpy as np
import pytest

import jaxprobe as jp
from jaxprobe.cli import job
from tests.support.checkpoints import noise_image
from tests.support.commands import in_a_process, jaxprobe, words
from tests.support.hooks import QUESTION, answer_ids, assert_close, rows_of, writing


def test_the_head_sweep_prints_json_and_writes_a_run(one, prompt, hooks, inputs):
    printed = jaxprobe("sweep", "heads", **one, at="text", out="runs/cat", json=True).json
    assert set(printed) == {"baseline", "effect", "method", "out", "report", "notes"}
    zeroed = "z", 1, writing(0, rows_of("text", prompt), hooks.columns(4))
    assert_close(printed["baseline"], hooks.margin(inputs, answer_ids(prompt)))
    assert_close(printed["baseline"] + printed["effect"][1][4], hooks.margin(inputs, answer_ids(prompt), zeroed))
    assert jp.open_run("runs/cat").effect.values.tolist() == printed["effect"]
    assert {"report.html", "effect.png", "effect.csv", "manifest.json"} <= {
        path.name for path in Path("runs/cat").iterdir()
    }

    page = Path("runs/cat/report.html").read_text()
    Path("runs/cat/report.html").unlink()
    assert jaxprobe("report", "runs/cat").code == 0
    assert Path("runs/cat/report.html").read_text() == page and '"attention":' in page


@pytest.mark.full
def test_without_json_it_prints_ten_heads_and_the_report(one, vlm, prompt):
    lines = jaxprobe("sweep", "heads", **one).out.splitlines()
    rows = [line.split() for line in lines if line[:1].isdigit()]
    effects = jp.sweep_heads(*vlm[:2], prompt).values
    assert [int(layer) * 6 + int(head) for layer, head, _ in rows] == np.argsort(-abs(effects), None)[:10].tolist()
    assert Path(lines[-1].removeprefix("Report: ")).is_file()


@pytest.mark.full
def test_a_folder_that_holds_another_run_is_refused_and_kept(one):
    first = jaxprobe("sweep", "heads", **one, at="last", out="run", json=True).json
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for change, cause in (
        ({"at": "text"}, 'settings.at was "last"'),
        ({"image": "corrupt.png"}, "examples[0].image"),
        ({"max_image_tokens": 40}, "max_image_tokens was 4"),
        ({"dtype": "bfloat16"}, "dtype was"),
    ):
        jaxprobe("sweep", "heads", **one | {"at": "last"} | change, out="run").refused("holds another run", cause)
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert jaxprobe("sweep", "heads", **one, at="last", out="run", json=True).json == first


def test_patching_prints_each_groups_margins(one, vlm, prompt):
    printed = jaxprobe("sweep", "patch", **one, corrupt_image="corrupt.png", groups="image,text,last", json=True).json
    corrupt = vlm[2](QUESTION, noise_image(seed=7), answers=["Left", "Right"])
    expected = jp.sweep_patch(*vlm[:2], prompt, corrupt)
    assert list(printed["patched"]) == ["image", "text", "last"]
    assert_close(list(printed["patched"].values()), expected.patched)
    assert_close([printed["clean"], printed["corrupt"]], [expected.clean, expected.corrupt])


MORE_SWEEPS = [
    ("heads", {"part": "mlp", "ablation": "mean", "metric": "kl"}, "effect", (3,), "change in kl"),
    ("heads", {"top": 3, "draws": 2, "at": "last", "layers": "1-2"}, "effect", (2, 6), "flatters"),
    ("heads", {"heads": "1.2,0.3", "draws": 2, "freeze_attention": True}, "k", (2,), "same-layer"),
    ("patch", {"corrupt_image": "corrupt.png", "by": "cell"}, "patched", (3, 4), '"by":"cell"'),
    ("patch", {"corrupt_image": "corrupt.png", "by": "path", "receivers": "2.0"}, "effect", (2, 6), "corrupt"),
]


@pytest.mark.parametrize(
    ("kind", "flags", "key", "shape", "shown"),
    [
        *(pytest.param(*case, marks=pytest.mark.full) for case in MORE_SWEEPS),
        ("knockout", {"by": "head", "at": "last", "keys": "box:0:0:20:20"}, "effect", (3, 6), "box:0:0:20:20"),
        ("lens", {"at": "image+last"}, "margin", (3, 5), "direct effect"),
    ],
)
def test_each_sweep_runs_and_reports(one, kind, flags, key, shape, shown):
    assert np.shape(jaxprobe("sweep", kind, **one, **flags, out="run", json=True).json[key]) == shape
    assert shown in Path("run/report.html").read_text()
    assert jaxprobe("sweep", kind, **one, **flags, out="run").out.endswith("report.html\n")


@pytest.mark.full
def test_a_labelled_response_is_contrasted(one, vlm):
    flags = one | {"answer": None, "versus": None, "response": "the cat and the dog", "metric": "contrast:false,true"}
    printed = jaxprobe("sweep", "knockout", "--span", "true=cat", "--span", "false=dog", **flags, json=True).json
    prompt = vlm[2](QUESTION, noise_image(), response=flags["response"], spans=[("cat", "true"), ("dog", "false")])
    assert_close(printed["baseline"], jp.contrast("false", "true")(prompt)(vlm[0].apply(vlm[1], prompt)))


@pytest.mark.full
def test_what_a_sweep_saves_ask_applies(one, vlm, prompt):
    steered = jaxprobe(
        "sweep", "steer", **one, corrupt_image="corrupt.png", draws=1, save="d.safetensors", json=True
    ).json
    assert jaxprobe("sweep", "heads", **one, at="text", save="h.safetensors").code == 0
    direction, heads = jp.Direction.load("d.safetensors", vlm[0]), jp.HeadSet.load("h.safetensors", vlm[0])
    effect = steered["effect"][direction.layer][steered["strength"].index(direction.scale)]
    assert abs(effect) == np.abs(steered["effect"]).max()
    assert_close(jp.margin(vlm[0].apply(vlm[1], prompt, direction.edit(prompt))), steered["baseline"] + effect)

    again = jaxprobe("sweep", "heads", **one, heads="h.safetensors", draws=1, json=True).json
    assert_close(
        again["baseline"] + again["curve"]["chosen"][-1], jp.margin(vlm[0].apply(vlm[1], prompt, heads.edit(prompt)))
    )

    asked = one | {"answer": None, "versus": None, "max_new_tokens": 6}
    printed = jaxprobe("ask", **asked, direction="d.safetensors", heads="h.safetensors", during="new", json=True).json
    edits = [each.edit(prompt, prompt.reply) for each in (heads, direction)]
    plain, edited = (jp.generate(*vlm[:2], prompt, own, max_new_tokens=6).text for own in (None, edits))
    assert printed["answer"] == plain != edited == printed["edited_answer"]
    assert (printed["length"], printed["truncated"], printed["decoding"]["method"]) == (6, True, "greedy")


@pytest.mark.parametrize(
    ("kind", "flags", "cause"),
    [
        ("heads", {"image": "absent.png"}, "absent.png"),
        ("heads", {"image": __file__}, "not an image"),
        ("heads", {"prompt": "the " * 2000}, "context length"),
        ("heads", {"prompt": None}, "--prompt"),
        ("heads", {"answer": None}, "--answer"),
        ("heads", {"at": "txt"}, "Did you mean 'text'"),
        ("heads", {"at": "span:zebra"}, "does not contain 'zebra'"),
        ("heads", {"layers": "1-3"}, "no layer 3"),
        ("heads", {"heads": "3.0"}, "no layer 3"),
        ("heads", {"dtype": "float16"}, "bfloat16"),
        ("heads", {"metric": "loss"}, "Unknown metric"),
        ("heads", {"model": "./absent"}, "no checkpoint folder"),
        ("heads", {"template": "absent.jinja"}, "neither a Jinja template nor a text file"),
        ("heads", {"template": "clean.png"}, "binary data"),
        ("heads", {"out": "."}, "not a run folder"),
        ("heads", {"save": "clean.png"}, "not a file of heads"),
        ("patch", {"corrupt_prompt": ""}, "--corrupt-prompt is empty"),
        ("patch", {"corrupt_image": "corrupt.png", "by": "cell", "at": "text"}, "no image cell"),
        ("patch", {}, "--corrupt-image"),
        ("patch", {"corrupt_prompt": "Where?"}, "part at token"),
        ("patch", {"corrupt_image": "corrupt.png", "by": "path", "receivers": "2.0", "site": "z"}, "q, k, v"),
        ("steer", {"direction": "clean.png"}, "saved by jaxprobe"),
        ("steer", {"corrupt_image": "corrupt.png", "strengths": "1;2"}, "--strengths"),
        ("knockout", {"window": 9}, "window"),
    ],
)
def test_a_mistake_exits_2_before_the_weights_load(one, monkeypatch, kind, flags, cause):
    monkeypatch.setattr(job, "load_weights", lambda *_: pytest.fail("The weights were loaded."))
    jaxprobe("sweep", kind, **one | flags).refused(cause)
    assert not Path("runs").exists()


@pytest.mark.full
def test_a_command_leaves_pytorch_unimported_and_gives_the_same_numbers(one):
    code = (
        "import atexit, sys; from jaxprobe.cli.main import main;"
        "atexit.register(lambda: print('imported torch:', 'torch' in sys.modules, file=sys.stderr)); main()"
    )
    flags = {**one, "at": "last", "json": True}
    apart = in_a_process([sys.executable, "-c", code, *words("sweep", "heads", **flags, out="apart")])
    assert apart.err.endswith("imported torch: False\n")
    assert_close(apart.json["effect"], jaxprobe("sweep", "heads", **flags).json["effect"])
