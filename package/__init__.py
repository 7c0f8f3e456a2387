"""Local features for photos, and the training of their descriptor. Each part loads on first use."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("features", "ingest", "pipeline", "tools", "train"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
