import logging
import os

import pytest
import torch

# Triton decides when a kernel is defined whether to interpret it, so this comes before any test imports one.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """The fast path's self-checks must not be remembered outside the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for name in "PATCHMILL_CACHE", "SLURM_STEP_NUM_TASKS":  # the tests may themselves run under srun
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def notices():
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
