"""The fast path proves itself once on each kind of GPU and version of the software, and remembers that it did."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from patchmill.ingest.base.environment import kernel_cache
from patchmill.ingest.base.progress import log
from patchmill.train.job.isolation import IsolatedError, isolated
from patchmill.train.kernels.agreement import stage_errors
from patchmill.train.kernels.caches import keep_builds_in, record_of
from patchmill.train.kernels.grid import programs
from patchmill.train.kernels.whole import dropout_errors, network_errors

TOLERANCES = {torch.bfloat16: 0.015, torch.float32: 1e-4}
"""For a stage alone. Rounding to bf16 costs about 0.002 each time; a slipped tap or lane costs 0.1 or more."""
NETWORK_TOLERANCES = {
    torch.bfloat16: {"descriptors": 0.1, "gradients": 0.45, "effect": 0.3},
    torch.float32: {"descriptors": 1e-3, "gradients": 0.02, "effect": 0.3},
}
"""Through all layers, bf16 costs descriptors 0.03 and gradients 0.2; GELU in place of ReLU costs them 0.5 and 0.9."""
SECONDS = 300
"""Ample for building every kernel on one slow core."""


class Comparison(NamedTuple):
    what: str
    error: float
    allowed: float


class SelfCheck:
    def __init__(
        self, device: torch.device, dtype: torch.dtype, channels: int, wrap: bool = False, head: str = "max"
    ) -> None:
        self.device, self.dtype, self.channels, self.wrap, self.head = device, dtype, channels, wrap, head
        keep_builds_in(kernel_cache(), "TRITON_CACHE_DIR")
        subject = {"dtype": str(dtype), "channels": channels, "wrap": wrap, "head": head}
        self.record = record_of("self-check", device, subject)

    def has_passed(self) -> bool:
        return os.access(self.record, os.F_OK)

    def run(self) -> str | None:
        """What is wrong, if anything. An illegal address or a compiler's abort ends a process, so another is used."""
        try:
            (comparisons,) = isolated(self._compare_if_admitted, seconds=SECONDS)
        except IsolatedError as error:
            return f"its check {error}"
        if comparisons is None:
            log.warning("the GPU takes no second process, so the check runs in this one, and a crash would end it")
            comparisons = list(self.compare())
            torch.cuda.empty_cache()
        return self.judge(comparisons)

    def compare(self) -> Iterator[Comparison]:
        device, dtype = self.device, self.dtype
        patches = programs(device) // 7 + 2  # the last layer has 8 tiles a patch, so some programs go round twice
        for what, error in stage_errors(device, dtype, self.channels, patches, self.wrap).items():
            yield Comparison(what, error, TOLERANCES[dtype])
        patches = max(patches, 4)  # the head's BatchNorm makes mere signs of fewer
        for what, error in dropout_errors(device, dtype, patches).items():
            yield Comparison(f"dropout: {what}", error, TOLERANCES[dtype])
        errors = network_errors(device, dtype, patches, channels=self.channels, wrap=self.wrap, head=self.head)
        for what, error in errors.items():
            yield Comparison(f"the whole network: {what}", error, NETWORK_TOLERANCES[dtype][what.split()[0]])

    def judge(self, comparisons: list[Comparison]) -> str | None:
        """Only a pass is remembered: a failure's cause may be mended."""
        for what, error, allowed in comparisons:
            if not error <= allowed:
                return f"it failed its check: {what} is off by {error:.2g}, where {allowed} is allowed"
        try:
            self.record.parent.mkdir(parents=True, exist_ok=True)
            self.record.write_text("{}")  # only its being there is read, so ranks may write it at once
        except OSError as error:
            log.warning(f"the check passed, but will be repeated: {error}; set PATCHMILL_CACHE to a writable folder")
        return None

    def _compare_if_admitted(self) -> list[Comparison] | None:
        """A GPU in exclusive mode, as some clusters have them, serves only the process that came first."""
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            torch.zeros(1, device=self.device)
        except torch.AcceleratorError as error:
            if getattr(error, "error_code", None) == 46:  # cudaErrorDevicesUnavailable
                return None
            raise
        return list(self.compare())
