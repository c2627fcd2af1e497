import gc
import logging
import os
import signal
import sys
import warnings
from importlib.metadata import version

import pytest
from hypothesis import settings
from jaxtyping import install_import_hook

# The tests are of the CPU; an accelerator's plugin is never loaded by accident.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# A pool's idle threads spin, which would starve the other workers.
os.environ.setdefault("SPECJAX_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Most of the tests' time goes to compiling. These spare LLVM's work, and leave XLA's passes on.
QUICK = "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
if version("jaxlib").startswith("0.10."):
    QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", f"{QUICK} --xla_cpu_parallel_codegen_split_count=1")
# A stored program would hide a test's patch of the device code, which JAX's own cache sees.
os.environ["SPECJAX_STORE_PROGRAMS"] = "0"
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
gc.set_threshold(200_000)  # tracing makes so many objects that collecting them would weigh
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Shape annotations are enforced in the device code.
DEVICE_CODE = [
    *(f"specjax.core.{name}" for name in ("arrays", "noise", "ranking")),
    *(
        f"specjax.drafters.{name}"
        for name in ("growth", "ngram", "recycle.drafter", "recycle.memory")
    ),
    *(f"specjax.ops.cpu.{name}" for name in ("kernels", "sampler")),
    *("specjax.rules", "specjax.decode.trimming", "specjax.ops.reference"),
]
if sys.version_info >= (3, 15):  # jaxtyping 0.3's import hook fails there
    DEVICE_CODE = []
with install_import_hook(DEVICE_CODE, "beartype.beartype"):
    import specjax.engine.engine

for name in DEVICE_CODE:  # or moving a module would turn its checks off in silence
    assert name in sys.modules, f"{name} was not imported, so its shapes are not checked"

from specjax.engine.runner.lowering import Lowering  # noqa: E402
from specjax.ops.platforms import select  # noqa: E402
from tests.support.checkpoints import RECITAL, write_checkpoint, write_reciter  # noqa: E402
from tests.support.passes import one_bucket  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Turns LLVM's optimiser off, in the processes that a test starts too."""
    import jax  # only now, since it reads the environment

    off = not item.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", off)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(off)


@pytest.fixture(scope="session", autouse=True)
def own_caches(tmp_path_factory):
    """All workers, and the processes that they start, share one compilation cache."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent
    settings = {
        "jax_compilation_cache_dir": os.environ.get("SPECJAX_TEST_CACHE", str(shared / "xla")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for name, value in settings.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        compilation_cache.reset_cache()
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores SIGINT, and so would the tests and their children."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """Deep enough for EAGLE-3's usual taps."""
    return write_checkpoint(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    """A disturbed copy of `tiny`, so that it is right some of the time."""
    return write_checkpoint(tmp_path_factory.mktemp("draft"), disturbance=0.12)


@pytest.fixture(scope="session")
def plain(tiny):
    return specjax.Engine(tiny, drafter=None)


@pytest.fixture(scope="session")
def engine(tiny, tiny_draft):
    return specjax.Engine(tiny, drafter=tiny_draft, num_speculative_tokens=3, max_num_seqs=4)


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"), RECITAL)


@pytest.fixture
def few_programs(monkeypatch):
    """Makes `one_bucket` the default, for commands and examples, which cannot be given it."""
    platform = one_bucket("cpu")
    monkeypatch.setattr(select, "cpu_platform", lambda device: platform)


@pytest.fixture
def no_compilation(monkeypatch):
    """For bad input, which must be refused before anything is compiled."""

    def refuse(*arguments):
        pytest.fail("A program was compiled")

    monkeypatch.setattr(Lowering, "lower", refuse)


@pytest.fixture
def command_line(monkeypatch):
    """Undoes what the command does to logging and warnings."""
    logger = logging.getLogger("specjax")
    for owner, name in ((logger, "handlers"), (logger, "propagate"), (warnings, "showwarning")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    yield
    logger.setLevel(logging.NOTSET)
