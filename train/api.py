"""Scoring and exporting from Python, each in one call."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from patchmill.features.opening import open_model
from patchmill.ingest.base.errors import PatchmillError, needing_the_extra
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.scenes import was_learnt
from patchmill.pipeline.devices import resolve_device
from patchmill.train.evaluate.describing import by_model, check_corpus
from patchmill.train.evaluate.evaluation import assess, eval_set_for
from patchmill.train.export.facts import facts_of
from patchmill.train.export.threshold import Threshold
from patchmill.train.network.base import Network
from patchmill.train.network.folding import fold
from patchmill.train.network.making import UserNet
from patchmill.train.run.fingerprints import WEIGHTS, weights_fingerprint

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
    if masks not in ("use", "ignore"):
        raise PatchmillError(f"masks cannot be {masks!r}; choose use or ignore")
    if patches is not None and patches < 8:
        raise PatchmillError(f"a sample needs at least 8 patches, not {patches}")
    corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
    eval_set = eval_set_for(None, corpus, split)
    device = resolve_device(device or open_model(model).device or "cpu")
    known = getattr(model, "trained_on", None) or {}
    learnt = was_learnt(corpus, eval_set.split, known.get("fingerprint"), known.get("photos", "").split())
    if isinstance(model, Network):  # as `eval` runs it
        model = fold(model).to(device)
    opened = open_model(model, device=device)
    check_corpus(opened, corpus)
    if masks == "ignore":
        opened = replace(opened, takes_masks=False)
    scores = assess(by_model(opened, corpus, device), corpus, eval_set, patches, threshold=threshold).scores
    return scores | {"split": split, "held_out": eval_set.held_out, "learnt": learnt and not eval_set.held_out}


def export_onnx(
    model: nn.Module,
    out: Location,
    *,
    size: int | tuple[int, int] | None = None,
    channels: int = 1,
    threshold: float | None = None,
    precision: str = "fp32",
    whole_image: bool = False,
    overwrite: bool = False,
) -> None:
    """Write any module as an ONNX file that has been checked against it, and gives descriptors of unit length.

    It takes patches of `channels` and `size`, which Patchmill's own models know. `precision` may be "fp16".
    With `whole_image`, a model of corners takes a photo instead, and gives keypoints, descriptors and scores.
    Without `overwrite`, it replaces only an export of the same weights, or of the run that the model was loaded from.
    """
    if not isinstance(model, nn.Module):
        raise PatchmillError(f"export_onnx takes a module first, not {model!r:.80}; load_model(run) gives a run's")
    if threshold is not None and not -1 <= (threshold := float(threshold)) <= 1:
        raise PatchmillError(f"the threshold is a similarity from -1 to 1, so it cannot be {threshold}")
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
        from patchmill.train.export.model_files import ModelFiles
        from patchmill.train.export.onnx_file import export

    whole = None
    if whole_image:
        with needing_the_extra("photos"):
            from patchmill.train.export.whole_image.exporting import WholeImage
        whole = WholeImage(net, channels)

    files = ModelFiles(Path(out), _fingerprints(net), overwrite)
    if threshold is None:
        log.warning(f"{out} records no threshold; score(model, corpus)['threshold'] gives one, for threshold=")
    given = Threshold(threshold, "unknown" if threshold is None else "given on export")
    export(net, files, facts_of(net, channels, given, None), precision, whole)


def _fingerprints(net: Network) -> dict[str, str]:
    """A model that has been changed since it was loaded is no longer one that its run could give again."""
    weights = weights_fingerprint(net.state_dict())
    return net.fingerprints if net.fingerprints and net.fingerprints[WEIGHTS] == weights else {WEIGHTS: weights}
