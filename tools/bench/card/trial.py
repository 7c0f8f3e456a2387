"""What the parts share: the device, the size of the work, and their way of reporting."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from patchmill.train.settings import PRESETS


class Failure(NamedTuple):
    reason: str


class Skip(NamedTuple):
    reason: str


Findings = Iterator[dict[str, Any] | Failure | Skip]
"""A part yields its figures as it gets them, so that they outlive a crash."""

SMALL_BATCH = {"identities": 4, "views": 2, "confusers": 3}
SMALL_NETWORKS = "tiny", "compact"
"""The presets that most people should train."""


@dataclass(frozen=True)
class Trial:
    scratch: Path
    device: str
    small: bool
    """A run that tries every part, but is too small for its times to mean much."""
    no_fast_path: str | None = None
    """Why the recipe would not run on the fast path here."""
    earlier: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The results so far, by part."""

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def corpus(self) -> Path:
        return self.scratch / "corpus"

    @property
    def cache(self) -> Path:
        return self.scratch / "cache"

    def flags(self, preset: str = "recipe", **more: Any) -> dict[str, Any]:
        flags = PRESETS[preset] | {"device": self.device}
        if self.small:
            flags |= SMALL_BATCH | ({"width": 4} if self.no_fast_path else {})
        return flags | more


def unless(condition: bool, reason: str) -> Findings:
    if not condition:
        yield Failure(reason)
