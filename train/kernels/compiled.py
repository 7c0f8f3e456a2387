"""`torch.compile`, with its work kept from job to job and its failures put into words."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed

from patchmill.ingest.base.environment import compiler_cache, kernel_cache
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.train.kernels.caches import keep_builds_in

Function = TypeVar("Function", bound=Callable[..., Tensor])


def compiled(function: Function, what: str) -> Function:
    """It compiles on its first call, for that call's shapes. Dropout draws what it would draw eagerly."""
    keep_builds_in(kernel_cache(), "TRITON_CACHE_DIR")
    cache = keep_builds_in(compiler_cache(), "TORCHINDUCTOR_CACHE_DIR")
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\._inductor")  # about its own insides
    log.info(f"compiling {what}: a minute or more the first time, and then seconds, from {cache}")
    return cast(Function, torch.compile(function, dynamic=False, options={"fallback_random": True}))


@contextmanager
def explaining_failure() -> Iterator[None]:
    """For the calls of a compiled function, and for its backward pass, which is built only when it first runs."""
    try:
        yield
    except BackendCompilerFailed as error:
        if isinstance(cause := error.inner_exception, torch.OutOfMemoryError):
            raise cause from None
        first_line = str(cause).strip().partition("\n")[0]
        raise PatchmillError(
            f"--kernels compiled cannot be had: torch.compile raised {type(cause).__name__}: {first_line}. "
            "It needs a C++ compiler on this node, and on a GPU Triton"
        ) from error


def compiled_for_inference(net: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    forward = compiled(net, "the network")

    def describe(patches: Tensor) -> Tensor:
        torch._dynamo.maybe_mark_dynamic(patches, 0)  # one program serves chunks of any length
        with explaining_failure():
            return forward(patches)

    return describe
