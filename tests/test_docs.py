"""The manual: every Python block and `jaxprobe` command runs, links lead somewhere, and the reference is current."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nbclient
import nbformat
import pytest
from PIL import Image

import jaxprobe as jp
from docs.scripts import reference, tutorial
from experiments import pope_questions, readme_picture
from jaxprobe.prompts.scene import draw_scene
from tests.support.coco import write_coco
from tests.support.commands import in_a_process, jaxprobe
from tests.support.data import write_data
from tests.support.dictionaries import WRITTEN

ROOT = Path(__file__).parents[1]
PAGES = sorted(page.relative_to(ROOT).as_posix() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
RUN_ELSEWHERE = ("docs/tutorial.md", "docs/reference.md", "docs/recipes.md")  # below, and in tests of their own
ON_REAL_WEIGHTS = ("README.md", "docs/models.md")  # the others use a small random model
NO_JAX = "import sys; sys.modules['jax'] = sys.modules['jaxprobe'] = None\n"
DECIMAL = re.compile(r"-?\d+\.\d+")


def blocks(page):
    found = re.findall(r"^```(.*)\n((?s:.*?))^```", (ROOT / page).read_text(), re.MULTILINE)
    return [(kind, code) for kind, code in found if kind.startswith("python") or re.search("^jaxprobe ", code, re.M)]


def released(name):
    return json.loads((ROOT / "tests" / "release" / "snapshots" / f"{name}.json").read_text())


@pytest.mark.full
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.real if page in ON_REAL_WEIGHTS else ())
        for page in PAGES
        if page not in RUN_ELSEWHERE and blocks(page)
    ],
)
def test_a_page_runs(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw_scene().save("photo.jpg")
    draw_scene(mirrored=True).save("mirrored.jpg")
    write_data(tmp_path, 4).rename("examples.jsonl")
    shutil.copytree(WRITTEN / "sae_lens" / "topk", "dictionary")
    names = {}
    for kind, code in blocks(page):
        if page not in ON_REAL_WEIGHTS:
            code = re.sub(r"HuggingFaceTB/SmolVLM-\w+-Instruct", str(request.getfixturevalue("vlm_folder")), code)
            code = re.sub(r"(max.image.tokens.)64", r"\g<1>4", code)
        if "without_jax.py" in kind:
            done = in_a_process([sys.executable, "-c", NO_JAX + code])
            assert done.code == 0, done.err
        elif "train_dictionary.py" in kind:
            continue  # it needs another environment, which the next test makes
        elif kind.startswith("python"):
            exec(compile(code, page, "exec"), names)
        else:
            for line in re.findall("^python -m experiments.pope_questions (.*)", code, re.MULTILINE):
                write_coco(tmp_path / "coco", 4).rename(line.split()[0])
                pope_questions.main(line.split())
            for line in re.findall("^jaxprobe (.*)", code.replace("\\\n", " "), re.MULTILINE):
                done = jaxprobe(*shlex.split(line, comments=True))
                assert done.code == 0, done.err


@pytest.mark.install
def test_sae_lens_trains_a_dictionary_on_collected_activations(vlm_folder, tmp_path, monkeypatch):
    """Its environment sees this one's packages, so that PyTorch is not installed again."""
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "other"], check=True)
    (next(tmp_path.glob("other/lib/*/site-packages")) / "ours.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(["other/bin/pip", "install", "--quiet", "--no-compile", "sae-lens==6.61.5"], check=True)
    given = {"model": vlm_folder, "max_image_tokens": 4, "data": write_data(tmp_path / "data", 8)}
    assert jaxprobe("collect", **given, layers=1, at="all", per_token=True, out="runs/activations").code == 0
    (script,) = [code for kind, code in blocks("docs/representations.md") if "train_dictionary.py" in kind]
    done = in_a_process(
        ["other/bin/python", "-c", script], env=os.environ | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    )
    assert done.code == 0, done.err
    assert min(jaxprobe("features", **given, dictionary="trained", json=True).json["explained_variance"].values()) > 0.9
    shutil.rmtree("other")


@pytest.mark.real
def test_the_tutorial_prints_and_draws_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown = tutorial.PAGE.read_text()
    printed = tutorial.with_outputs(shown)
    assert DECIMAL.split(printed) == DECIMAL.split(shown)
    numbers, expected = ([float(number) for number in DECIMAL.findall(text)] for text in (printed, shown))
    assert numbers == pytest.approx(expected, abs=0.011)  # another CPU may round the last digit the other way
    assert {plot.name for plot in tmp_path.glob("*.png")} == set(re.findall(r"\(images/(.*\.png)\)", shown))


@pytest.mark.real
def test_the_notebook_shows_each_view_and_reaches_its_finding(tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "colour.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)  # they would go stale
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.data for output in outputs if "data" in output]
    assert sum("image/png" in own for own in shown) == 4  # each figure once
    assert (
        sum(
            own["text/plain"].startswith(("Model", "Prompt", "Outputs", "Group", "Explorer")) and "text/html" in own
            for own in shown
        )
        == 5
    )
    baseline, _, low, high = map(float, DECIMAL.findall(outputs[-1].text))
    assert low < high < -baseline < 0  # the swap turns the answer round


def test_the_reference_is_current():
    is_current = reference.PAGE.read_text() == reference.page()
    assert is_current, "A docstring or a flag has changed. Run `make docs`."


def test_the_reference_has_every_public_name():
    spaces = {"jp": jp, "jp.sketch": jp.sketch, "jp.relations": jp.relations, "jp.overlays": jp.overlays}
    public = {f"{prefix}.{name}" for prefix, space in spaces.items() for name in space.__all__}
    assert set(re.findall(r"^### `(jp\..*)`", reference.PAGE.read_text(), re.MULTILINE)) == public - set(spaces)
    assert all(dir(space) == space.__all__ for space in spaces.values())


def test_the_reference_has_the_released_members_and_flags():
    entries = dict(re.findall(r"^### `(?:\w+\.)*(.*)`((?s:.*?))(?=^### |\Z)", reference.PAGE.read_text(), re.MULTILINE))
    classes = {"Config": "DecoderConfig", "Prompt with a reply": "Prompt"}  # the snapshot's own labels
    classes |= {"Picture": "LabelledPicture", "Located": "Grounding"}
    missing = []
    for path in released("members"):
        kind, *_, member = path.split(".")
        if not member.startswith("__") and not re.search(rf"[`.]{member}\b", entries.get(classes.get(kind, kind), "")):
            missing.append(path)
    for command, flags in released("flags").items():
        if any(name.startswith(f"{command} ") for name in entries):
            continue  # a group of commands
        shared = entries[command].partition("Shared: ")[2]
        groups = "|".join(re.findall(r"all \[(.*?)\]", shared))
        tables = re.findall(rf"^### (?:{groups})\n\n(?:\|.*\n)+", reference.PAGE.read_text(), re.MULTILINE | re.I)
        listed = re.findall(r"--[\w-]+", entries[command] + "".join(tables))
        missing += [f"{command} {flag}" for flag in flags["named"] if flag.startswith("--") and flag not in listed]
    assert missing == []


def test_the_manual_gives_the_core_commands_json_keys():
    manual = "".join((ROOT / page).read_text() for page in PAGES if page != "docs/reference.md")
    given = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    core = ("models", "convert", "parity", "plan", "report", "ask", "sweep")
    paths = [path for command, own in released("json_keys").items() if command.startswith(core) for path in own]
    # Intervals are given once, as `<name>_low` and `<name>_high`.
    keys = {re.sub("_(low|high)$", "", key) for path in paths for key in re.findall(r"\w+", path)}
    assert keys - given == set()


@pytest.mark.parametrize("page", [*PAGES, "weights/README.md", "experiments/README.md"])
def test_links_lead_somewhere(page):
    def leads(target, anchor):
        path = (ROOT / page).parent / target if target else ROOT / page
        if not (anchor and path.exists()):
            return path.exists()
        titles = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", (ROOT / page).read_text())
    assert [link for link in links if not leads(*link)] == []


@pytest.mark.full
def test_the_site_builds_with_a_search_index_and_loads_nothing_remote(tmp_path):
    done = in_a_process([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT)
    assert done.code == 0, done.err
    assert "attribution patching" in (tmp_path / "search" / "search_index.json").read_text()
    assert 'href="weights.html"' in (tmp_path / "models.html").read_text().partition("<article")[2]
    for page in tmp_path.glob("*.html"):
        assert re.findall(r'<(?:link|script|img|iframe)[^>]*"(?:https?:)?//[^>]*', page.read_text()) == []


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_readme_s_picture_can_be_drawn_again(vlm_folder, tmp_path):
    out = tmp_path / "picture.png"
    readme_picture.main(["--model", str(vlm_folder), "--max-image-tokens", "4", "--heads", "1.0", "--out", str(out)])
    assert Image.open(out).size == Image.open(ROOT / "docs" / "picture.png").size
