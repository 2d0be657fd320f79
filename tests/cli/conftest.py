import pytest

from tests.support.checkpoints import noise_image
from tests.support.hooks import QUESTION


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    noise_image().save("clean.png")
    noise_image(seed=7).save("corrupt.png")


@pytest.fixture
def model(vlm_folder):
    return {"model": vlm_folder, "max_image_tokens": 4}


@pytest.fixture
def one(model):
    """The flags of the `prompt` fixture."""
    return model | {"image": "clean.png", "prompt": QUESTION, "answer": "Left", "versus": "Right"}
