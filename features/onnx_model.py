"""Any ONNX model of patches, ours or another program's, as a function."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError, needing_the_extra

INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}


def is_onnx(path: Path) -> bool:
    """A run may have any name."""
    return path.suffix.lower() == ".onnx" and not path.is_dir()


class OnnxModel:
    def __init__(self, path: Path, device: torch.device) -> None:
        with needing_the_extra("export"):
            from patchmill.train.export.runtime import open_session
        path.stat()
        try:
            self.path, self.session = path, open_session(path, device.type == "cuda")
        except Exception as error:  # ONNX Runtime's errors share no type
            raise PatchmillError(f"ONNX Runtime cannot load {path}: {str(error).strip()}") from error
        inputs, outputs = self.session.get_inputs(), [output.name for output in self.session.get_outputs()]
        if len(inputs) != 1 or inputs[0].type not in INPUT_TYPES:
            takes = ", ".join(f"{given.name} as {given.type}" for given in inputs)
            raise PatchmillError(f"{path} takes {takes}; a model of patches takes one array of floats")
        if len(outputs) > 1 and "descriptors" not in outputs:
            raise PatchmillError(f"{path} gives {', '.join(outputs)}; keep one, or name one of them `descriptors`")
        (self.input,), self.output = inputs, outputs[0] if len(outputs) == 1 else "descriptors"
        declared = self.input.shape or [None] * 4
        self.batch, *self.sides = (side if isinstance(side, int) and side > 0 else None for side in declared)

    @property
    def facts(self) -> dict[str, str]:
        return dict(self.session.get_modelmeta().custom_metadata_map)

    @property
    def patch_shape(self) -> tuple[int, int] | None:
        """Where the model fixes it."""
        height, width = [None, None, *(self.sides[:2] if self.sides[2:] == [1] else self.sides)][-2:]
        return (height, width) if height and width else None

    def function(self, shape: tuple[int, int]) -> tuple[Callable[[Tensor], Any], int] | None:
        """Of (N, channels, *`shape`), with the channels that it takes; None if it takes another shape."""
        layouts = (1, *shape), (2, *shape), (*shape, 1), shape
        if (layout := next(filter(self._takes, layouts), None)) is None:
            return None

        def run(patches: Tensor) -> Any:
            values = patches.cpu().numpy().astype(INPUT_TYPES[self.input.type], copy=False).reshape(-1, *layout)
            rows = self.batch or len(values)  # a fixed batch gets whole ones, the last filled up with repeats
            whole = np.resize(values, (-(-len(values) // rows), rows, *layout))
            found = [self.session.run([self.output], {self.input.name: some})[0] for some in whole]
            return np.concatenate(found)[: len(values)]

        return run, 2 if layout == layouts[1] else 1

    def _takes(self, layout: tuple[int, ...]) -> bool:
        return len(layout) == len(self.sides) and all(
            s in (None, own) for own, s in zip(layout, self.sides, strict=True)
        )
