"""What the parts of `bench card` are given, and what they give back."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Failure(NamedTuple):
    reason: str


class Skip(NamedTuple):
    reason: str


Findings = Iterator[dict[str, Any] | Failure | Skip]
"""A part yields its figures as it gets them, so that they outlive a crash."""


@dataclass(frozen=True)
class Trial:
    scratch: Path
    device: str
    small: bool
    """Every part runs, but on too few patches for times or scores to mean anything."""
    fast_path: bool = False
    """Whether this device could run it."""
    size: dict[str, int] = field(default_factory=dict)
    """The settings that make the work fit this device."""

    @property
    def corpus(self) -> Path:
        return self.scratch / "corpus"

    def flags(self, preset: str, **more: Any) -> dict[str, Any]:
        return {"preset": [preset], "device": self.device} | self.size | more
