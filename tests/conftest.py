import gc
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.browser import browser, visit  # noqa: F401 (fixtures)
from tests.support.bucket import bucket  # noqa: F401 (a fixture)

# Set before JAX and transformers are imported, and inherited by the commands that tests start.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(tempfile.gettempdir()) / "jaxprobe-test-compilations"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def pytest_configure(config):
    """Small models spend their time compiling, so they compile with less effort. Real ones run as users do."""
    if config.option.markexpr not in ("real", "install"):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        older_emitters = " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10.")
        os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + older_emitters)


@pytest.fixture(autouse=True, scope="module")
def few_memory_maps():
    """Each compiled program holds some, and past Linux's limit of 65,530 the process crashes."""
    maps = Path("/proc/self/maps")
    if "jax" in sys.modules and maps.exists() and maps.read_text().count("\n") > 25_000:
        sys.modules["jax"].clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def vlm_folder(tmp_path_factory):
    from tests.support.checkpoints import write_smolvlm

    return write_smolvlm(tmp_path_factory.mktemp("tiny") / "tiny-vlm")


@pytest.fixture(scope="session")
def vlm(vlm_folder):
    """A small random SmolVLM without tiles: the model, its parameters and its processor."""
    import jaxprobe as jp

    return jp.load(vlm_folder, max_image_tokens=4)


@pytest.fixture(scope="session")
def prompt(vlm):
    from tests.support.checkpoints import noise_image
    from tests.support.hooks import QUESTION

    return vlm[2](QUESTION, noise_image(), answers=["Left", "Right"])


@pytest.fixture(scope="session")
def inputs(hooks):
    """PyTorch's form of `prompt`."""
    from tests.support.checkpoints import noise_image
    from tests.support.hooks import QUESTION

    return hooks.inputs(QUESTION, noise_image())


@pytest.fixture
def compilations():
    """The names of the functions that are lowered while the test runs."""
    import jax

    names = []

    def listen(event, duration, **facts):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(facts["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def work():
    """What the engine has handed to the devices since the test began."""
    from jaxprobe.util.work import done

    done.clear()
    return done


@pytest.fixture(scope="session")
def hooks(vlm_folder):
    from tests.support.hooks import Hooks

    return Hooks(vlm_folder, max_image_tokens=4)


@pytest.fixture(scope="session")
def site_hooks(vlm_folder):
    from tests.support.sites import SiteHooks

    return SiteHooks(vlm_folder, max_image_tokens=4)
