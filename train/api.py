"""Scoring, describing and exporting from Python, each in one call."""

import copy
import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from patchmill.features.onnx_model import OnnxModel, is_onnx
from patchmill.ingest.base import arguments
from patchmill.ingest.base.arguments import converted
from patchmill.ingest.base.errors import PatchmillError, needing_the_extra
from patchmill.ingest.base.limits import DETECTED_SIDE, KEYPOINTS
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.pipeline.devices import HOST, resolve_device
from patchmill.train.evaluate.describing import Describer
from patchmill.train.evaluate.evaluation import assess, eval_set_for
from patchmill.train.export.facts import facts_of
from patchmill.train.export.threshold import Threshold
from patchmill.train.network.base import Network, evaluating
from patchmill.train.network.folding import fold
from patchmill.train.network.operations import with_channels
from patchmill.train.network.user_net import UserNet
from patchmill.train.run.checkpoint import load_model
from patchmill.train.settings import Settings

Location = str | os.PathLike[str]


def score(
    model: Callable[[Tensor], Any],
    corpus: Corpus | Location,
    *,
    split: str = "val",
    patches: int | None = None,
    threshold: float | None = None,
    masks: str = "use",
    device: str | torch.device | None = None,
) -> dict[str, Any]:
    """What `patchmill eval --json` prints, for any module or function from patches to descriptors.

    It gets float32 (N, channels, height, width), with the corpus's mask as a second channel unless `masks` is
    "ignore", on `device`: by default that of a module's weights, or the CPU. Without a val split, "val" is the
    identities that a run would hold out. `patches` asks for a fixed sample of at most so many.
    """
    if not callable(model):
        raise PatchmillError(f"score takes a module or a function first, not {model!r}; load_model(run) gives a run's")
    corpus, masks = corpus if isinstance(corpus, Corpus) else Corpus(corpus), Settings(masks=masks).masks
    if patches is not None and patches < 8:
        raise PatchmillError(f"a sample needs at least 8 patches, not {patches}")
    module = model if isinstance(model, nn.Module) else None
    weights = next(module.parameters(), None) if module is not None else None
    device = resolve_device(device or ("cpu" if weights is None else weights.device))
    channels = 1 if masks == "ignore" else corpus.channels
    eval_set = eval_set_for(None, corpus, split)

    def describe(given: Tensor) -> Any:
        return model(with_channels(given, model.channels) if isinstance(model, Network) else given)

    with nullcontext() if module is None else evaluating(module):
        scores = assess(
            Describer.function(describe, corpus, device, channels), eval_set, patches, threshold=threshold
        ).scores
    return scores | {"split": split, "held_out": eval_set.held_out}


def describe(
    model: nn.Module | Location,
    image: Any,
    keypoints: Any = None,
    *,
    max_keypoints: int = KEYPOINTS,
    radii: tuple[float, float] | None = None,
    size: int | tuple[int, int] | None = None,
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """An image's keypoints, as rows of x, y, σ and the angle in degrees; and their descriptors, as rows of unit length.

    `model` is a module, a run or an ONNX file. `image` is a path, a Pillow image, a gray or RGB array, or a tensor.
    `keypoints` are OpenCV's, kornia's frames, or rows as above with or without the angle; by default they are detected.
    A model that does not record them needs its patches' `radii`, and a module that is not Patchmill's their `size`.
    """
    from patchmill.features.describing import PhotoModel
    from patchmill.ingest.photos.keypoints import keypoints_from  # these need an extra
    from patchmill.ingest.photos.reading import Photo

    radii, shape = converted("radii", arguments.radii, radii), converted("size", arguments.patch_size, size)
    if max_keypoints < 1:
        raise PatchmillError(f"max_keypoints must be at least 1, not {max_keypoints}")
    if isinstance(model, nn.Module):
        opened = PhotoModel.of_module(model, radii, shape)
    elif not isinstance(model, str | os.PathLike):
        raise PatchmillError(f"describe takes a module, a run or an ONNX file first, not {type(model).__name__}")
    elif is_onnx(Path(model)):
        opened = PhotoModel.of_onnx(OnnxModel(Path(model), HOST), radii)
    else:
        opened = PhotoModel.of_module(fold(load_model(model)), radii, shape)
    photo = Photo.of(image)
    found = opened.detect(photo, max_keypoints, DETECTED_SIDE) if keypoints is None else keypoints_from(keypoints)
    return found, opened.describe(photo, found)


def export_onnx(
    model: nn.Module,
    out: Location,
    *,
    size: int | tuple[int, int] | None = None,
    channels: int = 1,
    threshold: float | None = None,
    precision: str = "fp32",
) -> None:
    """Write any module as an ONNX file that has been checked against it, and gives descriptors of unit length.

    It takes patches of `channels` and `size`, which Patchmill's own models know. `precision` may be "fp16".
    """
    net = copy.deepcopy(model).cpu().float()
    sides = (size, size) if isinstance(size, int) else size
    if not isinstance(net, Network):
        if sides is None:
            raise PatchmillError("give the size of the patches that the model takes, such as size=32")
        net = UserNet(net, channels, sides, "the model")
    elif channels > net.channels or tuple(sides or net.size) != net.size:
        raise PatchmillError(
            f"the model takes patches of shape {(net.channels, *net.size)}; leave out size and channels"
        )
    with needing_the_extra("export"):
        from patchmill.train.export.onnx_file import export

        if threshold is None:
            log.warning(f"{out} records no threshold; score(model, corpus)['threshold'] gives one, for threshold=")
        given = Threshold(threshold, "unknown" if threshold is None else "given on export")
        export(net, Path(out), facts_of(net, channels, given, None), precision)
