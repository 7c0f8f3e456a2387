"""Runs and modules as models. `open_model` comes here for whatever needs torch."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from patchmill.features.model import Array, Model
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.manifest import Radii
from patchmill.train.engine import Engine, choose_engine, chunk_size, start_device
from patchmill.train.job.watchdog import Watchdog
from patchmill.train.network.base import Network, evaluating
from patchmill.train.network.folding import fold
from patchmill.train.network.operations import with_channels
from patchmill.train.run.checkpoint import Checkpoint, choose
from patchmill.train.run.fingerprints import weights_fingerprint
from patchmill.train.settings import Placement
from patchmill.train.user_code import blamed, same_name


def open_torch_model(source: Any, which: str, network: Any, flags: Mapping[str, Any]) -> Model:
    """`source` is the path of a run or a checkpoint, a loaded `Checkpoint`, a module or a function."""
    if callable(source):
        return _module_model(source, flags.get("device"))
    if not isinstance(source, Path | Checkpoint):
        raise PatchmillError(f"a model is a run, a checkpoint, an ONNX file or a module, not {type(source).__name__}")
    checkpoint = choose(source, which) if isinstance(source, Path) else source
    net = checkpoint.network(network_among(network, checkpoint) if isinstance(network, list) else network)
    if flags:
        placement = Placement(**flags)
        with Watchdog(placement.stall_seconds):
            engine = choose_engine(net, start_device(placement), placement, training=False)
        log.info(f"running {engine.description}")
    else:
        engine = Engine(net, torch.device("cpu"), torch.float32, fast=False)
    name = str(source) if isinstance(source, Path) else "the model"
    weights = weights_fingerprint(checkpoint.model)
    arithmetic = None if checkpoint.settings.network else str(engine.dtype)
    return replace(engine_model(engine), name=name, checkpoint=checkpoint, weights=weights, arithmetic=arithmetic)


def network_among(networks: list[str], checkpoint: Checkpoint) -> str | None:
    """Of several networks of the user's own, the one that is named as it was in this run's training."""
    if (recorded := checkpoint.settings.network) is None:
        return None
    return next((code for code in networks if len(networks) == 1 or same_name(code, recorded)), None)


def engine_model(engine: Engine) -> Model:
    """BatchNorm is folded into the convolutions, except on the fast path, which fuses its own."""
    if not engine.fast:
        engine = replace(engine, net=fold(engine.net).to(engine.device))

    def forward(patches: Tensor) -> Tensor:
        with engine.convolving():
            return engine(patches)

    model = _model(engine.net.eval(), forward, engine.device)
    # The fast path needs larger batches, so that the GPU works for longer than Python takes to launch its kernels.
    return replace(model, batch_pixels=engine.chunk * math.prod(engine.net.size) * (2 if engine.fast else 1))


def geometry_of(net: Network) -> tuple[bool | None, Radii | None]:
    """Whether the patches that it learnt from are log-polar, and their radii, as far as that is known."""
    if (corpus := net.trained_on) is None:
        return None, None
    return corpus["log_polar"], corpus["radii"]


def _module_model(module: Callable[[Tensor], Any], device: str | torch.device | None) -> Model:
    """The module is the caller's, so it is neither copied nor changed."""
    parameters = module.parameters() if isinstance(module, nn.Module) else ()
    weights = next((values for values in parameters if values.is_floating_point()), torch.empty(0))

    def forward(patches: Tensor) -> Any:
        with evaluating(module) if isinstance(module, nn.Module) else nullcontext():
            return module(patches.to(weights.dtype))

    return _model(module, forward, torch.device(device or weights.device))


def _model(module: object, forward: Callable[[Tensor], Any], device: torch.device) -> Model:
    """`forward` runs `module`. One of Patchmill's networks knows the facts of its patches."""

    def function(patches: Array) -> Tensor:
        with blamed(f"the model, given patches of shape {tuple(patches.shape)},"), torch.no_grad():
            patches = torch.as_tensor(patches, device=device).contiguous()
            if isinstance(module, Network):
                patches = with_channels(patches, module.channels)
            return torch.as_tensor(forward(patches)).float()

    facts: dict[str, Any] = {"takes_masks": True, "threads": torch.get_num_threads()}
    if isinstance(module, Network):
        facts |= {"shape": module.size, "takes_masks": module.channels == 2, "length": module.descriptor_length}
        facts["log_polar"], facts["radii"] = geometry_of(module)
        facts["detector"] = (module.trained_on or {}).get("detector")
    return Model(
        name="the model", function=function, device=str(device), batch_pixels=chunk_size(device, (1, 1)), **facts
    )
