"""hloc's file of matches: a group for each pair of photos."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from patchmill.features.hloc import FeatureFile, Pair
from patchmill.features.neighbours import Matches
from patchmill.features.storage import VERSION, keys_of, noticing_damage, record_of
from patchmill.ingest.base.errors import PatchmillError


class MatchFile:
    """Iterating gives each pair's names and matches. It refuses matches that were not made from `features`."""

    def __init__(self, path: Path, features: FeatureFile) -> None:
        if path.is_dir():
            raise PatchmillError(f"{path} is a folder, not a file of matches; `patchmill match` makes one")
        path.open("rb").close()  # names a missing or forbidden file more plainly than HDF5 would
        with noticing_damage(path):
            self.path, self.features, self.file = path, features, h5py.File(path, locking=False)
            self.record = record_of(self.file)
            if self.record["version"] > VERSION:
                raise PatchmillError(f"{path} was written by a newer Patchmill; upgrade this one")
            self._groups = [key.removesuffix("/matches0") for key in keys_of(self.file) if key.endswith("/matches0")]
        if not self._groups:
            raise PatchmillError(f"{path} holds no matches in hloc's layout; `patchmill match` makes such a file")
        self._photos = defaultdict[str, list[str]](list)
        for name in features.names:
            self._photos[name.replace("/", "-")].append(name)

    @property
    def is_verified(self) -> bool:
        """Whether the matches are known to fit their pair's geometry. hloc's are not."""
        return bool(self.record.get("settings", {}).get("verify"))

    def close(self) -> None:
        self.file.close()

    def __len__(self) -> int:
        return len(self._groups)

    def __iter__(self) -> Iterator[tuple[Pair, Matches]]:
        counts = {name: len(self.features.points(name)) for name in self.features.names}
        for group in self._groups:
            first, second = self._names(group)
            with noticing_damage(self.path):
                partners, scores = (self.file[group][key][()] for key in ("matches0", "matching_scores0"))
                rows = np.flatnonzero(partners >= 0)
                found = np.column_stack([rows, partners[rows]]).astype(np.intp)
                matches = Matches(found, 2 * scores[rows].astype(np.float32) - 1)
            # hloc's dense matchers end the array at its last match.
            is_whole = len(partners) == counts[first] or (partners[-1:] >= 0).all()
            if not is_whole or (found >= (counts[first], counts[second])).any():
                raise self._other_features(f"its keypoints of {first} or {second} differ")
            yield (first, second), matches

    def _names(self, group: str) -> Pair:
        """hloc writes - for / in a name, and / between the two. Its first versions wrote _ between them."""
        gap = "/" if "/" in group else "_"
        halves = [(group[:at], group[at + 1 :]) for at, letter in enumerate(group) if letter == gap]
        pairs = [
            (a, b) for one, other in halves for a in self._photos.get(one, ()) for b in self._photos.get(other, ())
        ]
        if not pairs:
            raise self._other_features(f"it has the pair {group}")
        if len(pairs) > 1:
            raise PatchmillError(f"{self.path}: {group} could mean several pairs of photos; rename one of them")
        return pairs[0]

    def _other_features(self, reason: str) -> PatchmillError:
        return PatchmillError(
            f"{self.path} was not made from {self.features.path} as it is now, since {reason}; run `patchmill match` "
            "on that file"
        )
