import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from matplotlib.figure import Figure

# Most of the tests' time goes to compiling, which these flags shorten.
FAST_COMPILE_FLAGS = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ >= (0, 12, 2):
    FAST_COMPILE_FLAGS += " --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
os.environ.setdefault("XLA_FLAGS", FAST_COMPILE_FLAGS)

# Tracing creates many long-lived objects, which the garbage collector would rescan repeatedly.
gc.set_threshold(100_000)

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    if "DSBO_TEST_DATA" not in os.environ:
        pytest.skip("set DSBO_TEST_DATA to a directory with the LIBSVM data sets")
    return Path(os.environ["DSBO_TEST_DATA"])


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    """Keep the command's compilation cache out of the user's home directory."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def set_optimization_level(request):
    """Machine code is optimized only for modules that are marked so, or with XLA_FLAGS empty."""
    is_optimized = request.node.get_closest_marker("optimized") or not os.environ["XLA_FLAGS"]
    jax.config.update("jax_disable_most_optimizations", not is_optimized)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="module")
def figures():
    """Every figure that is saved, by the stem of its file."""
    saved, save = {}, Figure.savefig

    def save_and_record(figure, path, **options):
        save(figure, path, **options)
        saved[Path(path).stem] = figure

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", save_and_record)
        yield saved
