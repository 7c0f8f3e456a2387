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

    inputs, outputs = session.get_inputs(), [output.name for output in session.get_outputs()]
    if len(outputs) > 1 and "descriptors" not in outputs:
        raise PatchmillError(f"{path} gives {', '.join(outputs)}; keep one, or name one of them `descriptors`")
    output = outputs[0] if len(outputs) == 1 else "descriptors"
    declared: list[Any] = []
    layout: Any
    if len(inputs) == 1 and inputs[0].type in INPUT_TYPES:
        declared = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape or [None] * 4]
    match declared:
        case [batch, height, width] | [batch, height, width, 1]:
            channels, layout = 1, np.s_[:, 0] if len(declared) == 3 else np.s_[:, 0, :, :, None]
        case [batch, None | 1 | 2 as channels, height, width]:
            layout = np.s_[:, :]
        case _:
            takes = ", ".join(f"{given.type} of shape {given.shape}" for given in inputs)
            raise PatchmillError(f"{path} takes {takes}; it must take one array of floats, (batch, 1, height, width)")

    def run(values: NDArray[Any]) -> NDArray[Any]:
        try:
            return np.asarray(session.run([output], {inputs[0].name: values})[0])
        except Exception as error:
            raise PatchmillError(f"{path} fails on patches of shape {values.shape}: {error}") from error

    def function(patches: Array) -> NDArray[Any]:
        values = on_host(patches).astype(INPUT_TYPES[inputs[0].type], copy=False)
        if channels == 2 and values.shape[1] == 1:
            values = np.concatenate([values, np.ones_like(values)], 1)
        values = values[layout]
        if batch is None:
            return run(values)
        # A fixed batch must be whole, so the last one is filled up with repeats.
        batches = np.resize(values, (-(-len(values) // batch), batch, *values.shape[1:]))
        return np.concatenate([run(some) for some in batches])[: len(values)]

    facts, radii = session.get_modelmeta().custom_metadata_map, None
    if "outer_radius_sigmas" in facts:
        radii = float(facts["inner_radius_sigmas"]), float(facts["outer_radius_sigmas"])
    return Model(
        name=str(path),
        function=function,
        shape=(height, width) if height and width else None,
        log_polar={"log-polar": True, "cartesian": False}.get(facts.get("geometry")),
        radii=radii,
        takes_masks=channels == 2,
        device="cpu",  # ONNX Runtime takes its input from the host, even for a GPU
        batch_pixels=GPU_PIXELS if on_gpu else CPU_PIXELS,
        threads=threads or default_threads(),
    )
