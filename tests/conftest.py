import atexit
import gc
import os
import tempfile
from functools import cache

# Numba reads this once, when it is imported. The tests then choose any count up to it.
os.environ["NUMBA_NUM_THREADS"] = "7"
# Test processes share the cores, and torch's threads would spin against one another's.
os.environ["GOMP_SPINCOUNT"] = "0"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
# Unless told not to, the cloud libraries ask metadata addresses for credentials.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Triton reads this when it is imported. `make test-gpu` runs the same tests of the CUDA engine on a real GPU.
os.environ["TRITON_INTERPRET"] = "0" if os.environ.get("ROWMILL_TEST_GPU") else "1"

import pytest
from hypothesis import settings
from loguru import logger

from rowmill.runner.execute import EXECUTORS
from rowmill.runner.plan import model
from rowmill.schemas import retries
from tests.support import mill as mill_module
from tests.support.hashing import HashingMill
from tests.support.loading import remember_models
from tests.support.mill import InlineExecutor, Mill

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@cache
def _before_the_first_import():
    gc.disable()  # Importing makes millions of objects that stay, and each collection would walk through them.
    import jax

    # JAX makes its devices once. Jobs that run in this process then take as many as they need.
    jax.config.update("jax_num_cpu_devices", 4)
    jax.devices()


def pytest_collectstart():
    """The frameworks are not imported at the top, or xdist would start its workers only after importing them too."""
    _before_the_first_import()


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(200_000, *gc.get_threshold()[1:])
    gc.enable()
    atexit.register(gc.unfreeze)  # Or Triton reports its frozen objects as leaks.


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.models import Zoo

    return Zoo(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """rowmill's own cache starts empty. The hub's models stay where they are."""
    from huggingface_hub import constants

    os.environ["HF_HOME"] = constants.HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """Neither for a retry, nor for the disk, since no test cuts the power."""
    monkeypatch.setattr(retries, "FIRST_WAIT", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def no_process_group_stays():
    """A split model's would end with its worker. Here it would make other libraries call its dead peers."""
    import torch

    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture
def spawning_mill(tmp_path, zoo, monkeypatch):
    """Runs jobs as users do, in worker processes."""
    remember_models(monkeypatch)
    return Mill(tmp_path, zoo.folder("llama"))


@pytest.fixture
def mill(spawning_mill, monkeypatch):
    """Runs the model in the test's own process, which spares each job the seconds that a worker takes to start."""
    monkeypatch.setitem(EXECUTORS, "local", InlineExecutor)
    return spawning_mill


@pytest.fixture
def hashing_mill(tmp_path, zoo, monkeypatch):
    """Runs jobs in the test's own process, on a model that only hashes its prompts."""
    remember_models(monkeypatch)
    mill = HashingMill(tmp_path, zoo.folder("llama", tokenizer=False))
    monkeypatch.setitem(EXECUTORS, "local", InlineExecutor)
    monkeypatch.setattr(mill_module, "open_backend", lambda *_: mill.backend)
    return mill


@pytest.fixture
def agent(spawning_mill):
    """Gives the mill a model that calls `add`, with `tools.py` and `pile.py:Pile`. Call it for another such model."""
    from tests.support.agents import ENVIRONMENT, TOOLS, save_agent

    def use(**options):
        spawning_mill.model = save_agent(tempfile.mkdtemp(dir=spawning_mill.folder), **options)

    use()
    spawning_mill.write("tools.py", TOOLS)
    spawning_mill.write("pile.py", ENVIRONMENT)
    return use


@pytest.fixture
def in_float32(spawning_mill):
    """For tests that hold results to transformers' more closely than int16, the default, can be."""
    spawning_mill.dtype = "float32"


@pytest.fixture
def half_types_stay(monkeypatch):
    """A CPU job is then packed in the half type that it names, on plain torch operations, as on an older GPU."""
    monkeypatch.setattr(model, "allows_int16", lambda job: False)


@pytest.fixture
def log():
    lines = []
    logger.remove()
    logger.add(lambda line: lines.append(line.record["message"]), level="DEBUG")
    yield lines
    logger.remove()
