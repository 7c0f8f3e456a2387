"""Photos to matches, without torch. The names load on first use, since most of them need the `photos` extra."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["describe", "describe_photos", "match", "match_photos", "open_model"]

if TYPE_CHECKING:
    from patchmill.features.describing import describe, describe_photos
    from patchmill.features.matching import match_photos
    from patchmill.features.neighbours import match
    from patchmill.features.opening import open_model
else:
    _HOMES = {
        "describe": "describing",
        "describe_photos": "describing",
        "match": "neighbours",
        "match_photos": "matching",
        "open_model": "opening",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
