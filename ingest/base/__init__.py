"""What every layer stands on: errors, the log, durable files, threads, and the job's allocation."""

from collections.abc import Callable
from pkgutil import resolve_name


def loader(package: str, **homes: str) -> Callable[[str], object]:
    """The `__getattr__` of `package`. `homes` gives each name's module within Patchmill."""

    def load(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return resolve_name(f"patchmill.{homes[name]}:{name}")

    return load
