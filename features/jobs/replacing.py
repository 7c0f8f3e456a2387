"""What replacing a feature file and replacing a match file have in common."""

from functools import cache

from patchmill.features.files.storage import Record
from patchmill.ingest.base.outputs import Loss


def narrower(old: Record, new: Record) -> str | None:
    """More keypoints, a higher ratio and no verification all keep what there was. Other changes do not."""
    for name, value in old.get("settings", {}).items():
        ours = new["settings"].get(name)
        widens = ours is not None and name in ("max_keypoints", "ratio") and ours > value
        if ours != value and not widens and (name, ours) != ("verify", False):
            flag = f"--no-{name}" if value is False else f"--{name.replace('_', '-')} {value}"
            return f"was made with {flag}, and the new file would lack some of what it holds"
    return None


def once(loss: Loss) -> Loss:
    """The check is repeated when the new file takes its name, but an unchanged file need not be read again."""
    remembered = cache(lambda path, *_: loss(path))
    return lambda path: remembered(path, path.stat().st_ino, path.stat().st_ctime_ns, path.stat().st_size)
