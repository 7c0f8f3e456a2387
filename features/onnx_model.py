"""Any ONNX model of patches, ours or another program's, run by ONNX Runtime."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from patchmill.features.model import CPU_PIXELS, GPU_PIXELS, Array, Model, default_threads, on_host
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log

CUDA = "CUDAExecutionProvider"
INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}


def open_session(model: bytes | Path, device: str = "cpu", threads: int | None = None) -> onnxruntime.InferenceSession:
    """`device` is auto, cpu, cuda or cuda:N. Where ONNX Runtime cannot use a GPU, it runs on the CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or default_threads()
    options.log_severity_level = 4  # its errors are raised as well
    providers: list[Any] = ["CPUExecutionProvider"]
    if device != "cpu" and CUDA in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed for torch, without importing torch
        providers.insert(0, (CUDA, {"device_id": device.partition(":")[2] or "0"}))
    return onnxruntime.InferenceSession(model, options, providers=providers)


def open_onnx(path: Path, device: object, threads: int | None) -> Model:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device := str(device)):
        raise PatchmillError(f"the device cannot be {device!r}; choose from auto, cpu, cuda and cuda:N")
    path.stat()  # names a missing file more plainly than ONNX Runtime would
    try:
        session = open_session(path, device, threads)
    except Exception as error:  # ONNX Runtime's errors share no type
        raise PatchmillError(f"ONNX Runtime cannot load {path}: {str(error).strip()}") from error
    on_gpu = CUDA in session.get_providers()
    if device.startswith("cuda") and not on_gpu:
        log.warning(f"{path} runs on the CPU, because ONNX Runtime can use no GPU here; it needs onnxruntime-gpu")

    function, facts = _Function(path, session), session.get_modelmeta().custom_metadata_map
    radii = None
    if "outer_radius_sigmas" in facts:
        radii = float(facts["inner_radius_sigmas"]), float(facts["outer_radius_sigmas"])
    return Model(
        name=str(path),
        function=function,
        shape=(function.height, function.width) if function.height and function.width else None,
        log_polar={"log-polar": True, "cartesian": False}.get(facts.get("geometry")),
        radii=radii,
        takes_masks=function.channels == 2,
        device="cpu",  # ONNX Runtime takes its input from the host, even for a GPU
        batch_pixels=GPU_PIXELS if on_gpu else CPU_PIXELS,
        threads=threads or default_threads(),
    )


class _Function:
    """It gives a session its patches in the type, the layout and the batch size that the file declares."""

    def __init__(self, path: Path, session: onnxruntime.InferenceSession) -> None:
        inputs, outputs = session.get_inputs(), [output.name for output in session.get_outputs()]
        if len(inputs) != 1 or inputs[0].type not in INPUT_TYPES:
            takes = ", ".join(f"{given.name} as {given.type}" for given in inputs)
            raise PatchmillError(f"{path} takes {takes}; a model of patches takes one array of floats")
        if len(outputs) > 1 and "descriptors" not in outputs:
            raise PatchmillError(f"{path} gives {', '.join(outputs)}; keep one, or name one of them `descriptors`")
        self.path, self.session, self.input = path, session, inputs[0]
        self.output = outputs[0] if len(outputs) == 1 else "descriptors"

        declared = [side if isinstance(side, int) and side > 0 else None for side in self.input.shape or [None] * 4]
        self.channels: int | None = 1
        match declared:
            case [batch, height, width]:
                self.axes = "hw"
            case [batch, height, width, 1]:
                self.axes = "hwc"
            case [batch, None | 1 | 2 as channels, height, width]:
                self.axes, self.channels = "chw", channels
            case _:
                raise PatchmillError(
                    f"{path} takes an array of shape {tuple(self.input.shape)}; a model of gray patches takes one of "
                    "(batch, 1, height, width)"
                )
        self.batch, self.height, self.width = batch, height, width

    def __call__(self, patches: Array) -> NDArray[Any]:
        values = on_host(patches).astype(INPUT_TYPES[self.input.type], copy=False)
        if self.channels == 2 and values.shape[1] == 1:
            values = np.concatenate([values, np.ones_like(values)], 1)
        if self.axes != "chw":
            values = values[:, 0] if self.axes == "hw" else values[:, 0, :, :, None]
        if self.batch is None:
            return self._run(values)
        # A fixed batch must be whole, so the last one is filled up with repeats.
        batches = np.resize(values, (-(-len(values) // self.batch), self.batch, *values.shape[1:]))
        return np.concatenate([self._run(batch) for batch in batches])[: len(values)]

    def _run(self, values: NDArray[Any]) -> NDArray[Any]:
        try:
            return np.asarray(self.session.run([self.output], {self.input.name: values})[0])
        except Exception as error:
            raise PatchmillError(f"{self.path} fails on patches of shape {values.shape}: {error}") from error
