import logging
import os

import pytest
import simulated_gpu
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime before Patchmill

# Triton decides when a kernel is defined whether to interpret it, so this comes before any test imports one.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not simulated_gpu.is_plugged_in():
        pytest.skip("needs the simulated GPU: make rehearse")
    if item.get_closest_marker("real_gpu") and (simulated_gpu.is_plugged_in() or not torch.cuda.is_available()):
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or the simulated GPU: make rehearse")


@pytest.fixture(scope="session", autouse=True)
def fault_log(tmp_path_factory):
    os.environ["SIMULATED_LOG"] = str(log := tmp_path_factory.mktemp("faults") / "log")
    return log


@pytest.fixture(autouse=True)
def faults(fault_log):
    """Takes what the simulated GPU has found so far, in any process. Whatever is left fails the test."""

    def take():
        found = fault_log.read_text() if fault_log.exists() else ""
        fault_log.unlink(missing_ok=True)
        return found

    yield take
    assert not (left := take()), left


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The fast path's self-checks must not be remembered outside the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for name in (
            "PATCHMILL_CACHE",
            "TORCHINDUCTOR_CACHE_DIR",
            "SLURM_STEP_NUM_TASKS",
        ):  # the tests may themselves run under srun
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def logged():
    """What Patchmill has logged during this test, whether or not a command has set up its own logging."""
    lines, logger = [], logging.getLogger("patchmill")

    def keep(record):
        lines.append(record.getMessage())
        return True

    logger.addFilter(keep)
    yield lambda: "\n".join(lines)
    logger.removeFilter(keep)


@pytest.fixture(autouse=True)
def logging_as_on_import():
    """A command sets up the process's logging, which must not reach the tests that follow it."""
    logger = logging.getLogger("patchmill")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)
