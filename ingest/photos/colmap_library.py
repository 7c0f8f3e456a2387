"""pycolmap, loaded safely. Import it from here."""

import zlib  # noqa: F401 (if it were loaded after pycolmap, it would bind to that one's copy, and crash on writing a PNG)

from patchmill.ingest.base.errors import needing_the_extra

with needing_the_extra("photos"):
    import pycolmap

pycolmap.logging.minloglevel = 3  # its errors are raised as well

__all__ = ["pycolmap"]
