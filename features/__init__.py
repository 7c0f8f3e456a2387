"""Photos to matches, without torch. The names load on first use, since most of them need the `photos` extra."""

from typing import TYPE_CHECKING

from patchmill.ingest.base import loader

__all__ = ["describe", "describe_photos", "match", "match_photos", "open_model"]

if TYPE_CHECKING:
    from patchmill.features.describing import describe
    from patchmill.features.jobs.extracting import describe_photos
    from patchmill.features.jobs.matching import match_photos
    from patchmill.features.opening import open_model
    from patchmill.features.pairs.neighbours import match
else:
    __getattr__ = loader(
        __name__,
        describe="features.describing",
        describe_photos="features.jobs.extracting",
        match="features.pairs.neighbours",
        match_photos="features.jobs.matching",
        open_model="features.opening",
    )
