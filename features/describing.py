"""A model on whole photos. Their patches are cut by the geometry that it records, as its corpus was."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from patchmill.features.onnx_model import OnnxModel, is_onnx
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.corpus.manifest import Radii, same_radius
from patchmill.ingest.photos.cutter import Geometry, cut
from patchmill.ingest.photos.detector import detect
from patchmill.ingest.photos.keypoints import Gray, Keypoints, inside, positions
from patchmill.ingest.photos.reading import Photo
from patchmill.train.engine import chunk_size, start_device
from patchmill.train.evaluate.evaluation import engine_of
from patchmill.train.export.embedding import inference_engine
from patchmill.train.export.facts import geometry_facts
from patchmill.train.network.base import Network, evaluating
from patchmill.train.network.operations import unit_length, with_channels
from patchmill.train.run.checkpoint import choose
from patchmill.train.settings import Placement
from patchmill.train.user_code import blamed

PIXELS_AT_ONCE = 2**24


@dataclass(frozen=True)
class PhotoModel:
    name: str
    function: Callable[[Tensor], Any]
    channels: int
    device: torch.device
    geometry: Geometry

    @classmethod
    def open(cls, path: Path, radii: Radii | None, placement: Placement, which: str, network: str | None) -> Self:
        """A run, a checkpoint or an ONNX file."""
        if is_onnx(path):
            return cls.of_onnx(OnnxModel(path, start_device(placement)), radii)
        engine = inference_engine(engine_of(choose(path, which), placement, network))
        net = engine.net.eval()
        geometry = _geometry(str(path), geometry_facts(net), net.size, radii)
        return cls(str(path), engine, net.channels, engine.device, geometry)

    @classmethod
    def of_onnx(cls, model: OnnxModel, radii: Radii | None) -> Self:
        if (shape := model.patch_shape) is None or (taken := model.function(shape)) is None:
            raise PatchmillError(
                f"{model.path} takes {tuple(model.input.shape)}, which is no batch of patches of one size"
            )
        return cls(str(model.path), *taken, torch.device("cpu"), _geometry(str(model.path), model.facts, shape, radii))

    @classmethod
    def of_module(cls, module: nn.Module, radii: Radii | None, shape: tuple[int, int] | None) -> Self:
        facts, channels = {}, 1
        if isinstance(module, Network):
            if shape not in (None, module.size):
                raise PatchmillError(f"the model takes patches of {module.size}; leave out size")
            facts, channels, shape = geometry_facts(module), module.channels, module.size
        if shape is None:
            raise PatchmillError("give the size of the patches that the model takes, such as size=32")
        weights = next(module.parameters(), torch.empty(0))

        def function(patches: Tensor) -> Any:
            with evaluating(module):
                return module(patches.to(weights.dtype))

        return cls("the model", function, channels, weights.device, _geometry("the model", facts, shape, radii))

    def detect(self, photo: Photo, most: int, side: int) -> Keypoints:
        """In the stored frame, as all keypoints here are."""
        return photo.to_stored(self.geometry.distinct(detect(photo.pixels, most, side)))

    @torch.no_grad()
    def describe(self, photo: Photo, keypoints: Keypoints, name: object = "the image") -> NDArray[np.float32]:
        """Rows of unit length."""
        if (outside := ~inside(positions(keypoints), photo.size, margin=-1)).any():
            raise PatchmillError(
                f"{outside.sum():,} keypoints, such as {tuple(keypoints[outside.argmax(), :2].tolist())}, lie outside "
                f"the {photo.size[0]}×{photo.size[1]} pixels of {name}; they are x and then y, before any EXIF rotation"
            )
        batches = self._batches(photo.pixels, photo.to_upright(keypoints))
        descriptors = torch.cat([self._describe(patches) for patches in batches])[: len(keypoints)].cpu()
        if not descriptors.isfinite().all():
            raise PatchmillError(f"{self.name} gives descriptors that are not finite")
        return unit_length(descriptors).numpy()

    def _batches(self, image: Gray, keypoints: Keypoints) -> Iterator[Tensor]:
        """Many are cut before any is described, since torch's threads keep the cores busy for a while after each."""
        shape = self.geometry.shape
        if not len(keypoints):  # only the model can tell its descriptors' length
            yield torch.zeros(1, *shape, dtype=torch.uint8)
        step = max(1, PIXELS_AT_ONCE // math.prod(shape))
        for start in range(0, len(keypoints), step):
            pixels = cut(image, keypoints[start : start + step], self.geometry, torch.get_num_threads())
            yield from torch.split(torch.from_numpy(pixels), 4 * chunk_size(self.device, shape))

    def _describe(self, pixels: Tensor) -> Tensor:
        patches = with_channels(pixels.to(self.device)[:, None] / 255, self.channels)
        with blamed(f"{self.name}, given patches of shape {tuple(patches.shape)},"):
            return torch.as_tensor(self.function(patches)).reshape(len(patches), -1).float()


def _geometry(name: str, facts: Mapping[str, Any], shape: tuple[int, int], given: Radii | None) -> Geometry:
    """Wrong radii would lose most matches without a sign, so none are guessed."""
    if "outer_radius_sigmas" in facts:
        recorded = Geometry(shape, (float(facts["inner_radius_sigmas"]), float(facts["outer_radius_sigmas"])))
        if given is not None and not all(map(same_radius, given, recorded.radii)):
            raise PatchmillError(f"{name} learnt from {recorded}; leave out the radii")
        given = recorded.radii
    if given is None:
        raise PatchmillError(
            f"{name} does not record how its patches were cut. Give their radii in a keypoint's sigmas: "
            "--radii INNER,OUTER for log-polar ones and --radii 0,HALF_SIDE for Cartesian ones, or radii= in Python"
        )
    geometry = Geometry(shape, given)
    if (kind := facts.get("geometry")) and (kind == "log-polar") != geometry.log_polar:
        raise PatchmillError(
            f"{name} is for {kind} patches, but the radii give {geometry}; only Cartesian ones start at 0"
        )
    return geometry
