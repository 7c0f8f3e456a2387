"""Local features for photos, and the training of their descriptor. Each part loads on first use."""

import os
from importlib import import_module
from types import ModuleType

# ONNX Runtime would report to Microsoft, under an identifier that it keeps in the user's cache. It reads this once.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> ModuleType:
    if name not in ("features", "ingest", "pipeline", "tools", "train"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
