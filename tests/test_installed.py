"""The project as users install it: outside the checkout, with no PyTorch."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from jaxprobe.prompts.scene import QUESTION, draw_scene
from tests.support.commands import in_a_process, words
from tests.support.type_checks import assert_types_are_known

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Those of a new environment. The tests share it, so that the dependencies are installed once."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    yield folder / "bin"
    shutil.rmtree(folder)


def test_the_wheel_holds_the_stubs(wheel):
    stubs = {path.relative_to(ROOT).as_posix() for path in (ROOT / "jaxprobe").rglob("*.pyi")}
    with zipfile.ZipFile(wheel) as archive:
        assert stubs | {"jaxprobe/__init__.pyi", "jaxprobe/py.typed"} <= set(archive.namelist())


def test_mypy_knows_the_types_of_the_installed_wheel(wheel, programs, tmp_path):
    run(programs / "pip", "install", "--no-compile", wheel)
    assert_types_are_known(tmp_path, "--python-executable", programs / "python", cwd=tmp_path)


def test_loading_does_not_say_that_models_need_pytorch(wheel, programs, vlm_folder, tmp_path):
    run(programs / "pip", "install", "--no-compile", wheel)
    code = "import sys, jaxprobe; print(jaxprobe.load(sys.argv[1])[0])"
    env = {name: value for name, value in os.environ.items() if not name.startswith("TRANSFORMERS_")}
    done = in_a_process([programs / "python", "-c", code, vlm_folder], cwd=tmp_path, env=env)
    assert done.out.startswith("Model(") and "PyTorch" not in done.err


def test_a_wheel_and_a_git_url_each_run_the_main_command(wheel, programs, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    draw_scene().save(tmp_path / "photo.jpg")
    flags = {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "max_image_tokens": 64, "image": "photo.jpg"}
    flags |= {"prompt": QUESTION, "answer": "Left", "versus": "Right", "at": "text", "out": "runs/cat", "json": True}

    results = []
    for source in (wheel, f"git+{ROOT.as_uri()}"):
        run(programs / "pip", "install", "--no-compile", source)
        assert "torch" not in run(programs / "pip", "freeze")
        results.append(in_a_process([programs / "jaxprobe", *words("sweep", "heads", **flags)], cwd=tmp_path).json)
        assert (tmp_path / "runs/cat/report.html").stat().st_size > 10_000
        shutil.rmtree(tmp_path / "runs")
        run(programs / "pip", "uninstall", "--yes", "jaxprobe")
    assert np.shape(results[0]["effect"]) == (30, 9) and results[0]["baseline"] > 0
    np.testing.assert_allclose(results[0]["effect"], results[1]["effect"], atol=1e-3)
