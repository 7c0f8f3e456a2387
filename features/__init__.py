"""Photos to matches, without torch. The names load on first use, since most of them need the `photos` extra."""

from typing import TYPE_CHECKING

from patchmill.ingest.base import loader

__all__ = ["describe", "describe_photos", "match", "match_photos", "open_model"]

if TYPE_CHECKING:
    from patchmill.features.describing import describe
    from patchmill.features.extracting import describe_photos
    from patchmill.features.matching import match_photos
    from patchmill.features.neighbours import match
    from patchmill.features.opening import open_model
else:
    __getattr__ = loader(
        __name__,
        describe="features.describing",
        describe_photos="features.extracting",
        match="features.neighbours",
        match_photos="features.matching",
        open_model="features.opening",
    )
