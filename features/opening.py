"""The one way to open a model."""

import os
import pkgutil
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from patchmill.features.baselines import BASELINES
from patchmill.features.model import Model, default_threads
from patchmill.ingest.base.errors import needing_the_extra
from patchmill.ingest.base.model_names import PRETRAINED, PRETRAINED_CHECKPOINT, PRETRAINED_ONNX, name_of_model

_opened: dict[object, Model] = {}
_opening = threading.RLock()
os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release)


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()  # a run's folder may have any name


def open_model(model: Any, *, checkpoint: str = "best", network: Any = None, **placement: Any) -> Model:
    """Open a run's folder, a checkpoint, an ONNX file, a module, or "pretrained", "rootsift" or "pixels".

    A path that exists comes before a name. `checkpoint` is "best" or "last", and `network` is the user's own network,
    if the run trained one. `placement` takes the commands' flags `device`, `precision`, `kernels` and `threads`.
    Without any of those, a module stays where it is, "pretrained" takes a GPU if ONNX Runtime has one, every other
    model runs on the CPU, and none of torch's settings change.
    """
    if isinstance(model, Model):
        return model
    if isinstance(model, str | os.PathLike):
        model, threads = Path(model), placement.get("threads") or default_threads()
        if (name := name_of_model(model)) in BASELINES:
            return replace(BASELINES[name], threads=threads)
        if name == PRETRAINED:
            return replace(_pretrained_once({"device": "auto"} | placement | {"threads": threads}), name=name)
        if is_onnx(model):
            with needing_the_extra("export"):
                from patchmill.features.onnx_model import open_onnx
            return open_onnx(model, placement.get("device", "cpu"), threads)
    return _in_torch(model, checkpoint, network, placement)


def _pretrained_once(placement: dict[str, Any]) -> Model:
    key = os.getpid(), frozenset(placement.items())  # a forked process cannot use its parent's GPU
    with _opening:
        if key not in _opened:
            _opened[key] = _pretrained(placement | {"device": str(placement["device"])})
        return _opened[key]


def _pretrained(placement: dict[str, Any]) -> Model:
    with needing_the_extra("photos"):
        from patchmill.features.onnx_model import has_cuda, open_onnx

    if has_cuda() or not placement["device"].startswith("cuda"):
        return open_onnx(PRETRAINED_ONNX, placement["device"], placement["threads"])
    # Only torch can reach that GPU. The facts stay the ONNX file's, so that no command can tell the two apart.
    metadata = open_onnx(PRETRAINED_ONNX, "cpu", 1).metadata
    return replace(_in_torch(PRETRAINED_CHECKPOINT, "best", None, placement), checkpoint=None, metadata=metadata)


def _in_torch(model: Any, checkpoint: str, network: Any, placement: dict[str, Any]) -> Model:
    """Torch lives in the layer above. This is the only place that reaches up to it."""
    open_torch_model = pkgutil.resolve_name("patchmill.train.inference:open_torch_model")
    opened: Model = open_torch_model(model, checkpoint, network, placement)
    return opened
