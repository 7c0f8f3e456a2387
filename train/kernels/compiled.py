"""Any network under `torch.compile`, for those that the fast path does not serve."""

import time

import torch
from torch import Tensor, nn
from torch._dynamo.exc import BackendCompilerFailed

from patchmill.ingest.base.environment import compiler_cache, kernel_cache
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.train.job.normalisation import SharedBatchNorm
from patchmill.train.kernels.caches import keep_builds_in


class CompiledNetwork:
    """It shares the network's parameters, and compiles on its first call."""

    def __init__(self, net: nn.Module) -> None:
        keep_builds_in(kernel_cache(), "TRITON_CACHE_DIR")
        self._cache = keep_builds_in(compiler_cache(), "TORCHINDUCTOR_CACHE_DIR")
        self._net, self._forward, self._called = net, torch.compile(net), False

    def __call__(self, patches: Tensor) -> Tensor:
        if not self._net.training:  # one program serves chunks of any length
            torch._dynamo.maybe_mark_dynamic(patches, 0)
        if self._called:
            return self._run(patches)
        for norm in (module for module in self._net.modules() if isinstance(module, SharedBatchNorm)):
            norm.forward = torch.compiler.disable(norm.forward)  # type: ignore[method-assign, no-untyped-call]
        log.info(f"compiling the network: a minute or more the first time, and then seconds, from {self._cache} ...")
        began = time.monotonic()
        descriptors, self._called = self._run(patches), True
        log.info(f"compiling the forward pass took {time.monotonic() - began:.1f} s")
        return descriptors

    def _run(self, patches: Tensor) -> Tensor:
        try:
            descriptors: Tensor = self._forward(patches)
        except BackendCompilerFailed as error:
            if isinstance(cause := error.inner_exception, torch.OutOfMemoryError):
                raise cause from None
            first_line = str(cause).strip().partition("\n")[0]
            raise PatchmillError(
                f"--kernels compiled cannot be had: torch.compile raised {type(cause).__name__}: {first_line}. "
                "It needs a C++ compiler on this node, and on a GPU Triton; or leave the flag out"
            ) from error
        return descriptors
