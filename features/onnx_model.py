"""ONNX Runtime, for any model of patches, ours or another program's, and for our whole-image files."""

import io
import math
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from patchmill.features.model import CPU_PIXELS, GPU_PIXELS, Array, Model, default_threads, on_host
from patchmill.features.onnx_seal import PRODUCER, has_seal, is_damaged
from patchmill.ingest.base.detectors import DETECTORS
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.threads import ordered_map
from patchmill.ingest.corpus.manifest import Radii

VERSION_KEY, VERSION = "patchmill_format_version", 1
"""In an exported file's metadata. The first files of version 1 lack the key."""
KIND_KEY, WHOLE_IMAGE = "patchmill_kind", "whole-image"
"""In the metadata of a file that takes a photo."""
LOG_POLAR = {"log-polar": True, "cartesian": False}
RESTORE = "export it again, or restore it from a copy"

CUDA = "CUDAExecutionProvider"
INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
CACHED_PIXELS = 2**15
"""So few patches that a network's maps of them stay in one core's cache."""

_redirecting = threading.Lock()
"""There is one stdout, and two threads that redirect it at once may leave it redirected."""


def has_cuda() -> bool:
    return CUDA in onnxruntime.get_available_providers()


def open_session(model: bytes | Path, device: str = "cpu", threads: int | None = None) -> onnxruntime.InferenceSession:
    """`device` is auto, cpu, cuda or cuda:N. Only auto may end on the CPU for want of a GPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise PatchmillError(f"the device cannot be {device!r}; choose from auto, cpu, cuda and cuda:N")
    refusal = f"--device {device} needs a GPU, but"
    if device.startswith("cuda") and not has_cuda():
        raise PatchmillError(
            f"{refusal} this ONNX Runtime was built without CUDA; install onnxruntime-gpu in its place, or use "
            "--device cpu"
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or default_threads()
    options.log_severity_level = 4  # its errors are raised as well
    providers: list[Any] = ["CPUExecutionProvider"]
    with ExitStack() as stack:
        if device != "cpu" and has_cuda():
            stack.enter_context(_redirecting)
            printed = stack.enter_context(redirect_stdout(io.StringIO()))  # which would spoil the output of --json
            onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed, without importing torch
            providers.insert(0, (CUDA, {"device_id": int(device.partition(":")[2] or 0)}))
        session = onnxruntime.InferenceSession(model, options, providers=providers)
    # Where CUDA fails, ONNX Runtime moves to the CPU without an error: as it starts, and again in any later call.
    session.disable_fallback()
    if device.startswith("cuda") and CUDA not in session.get_providers():
        raise PatchmillError(
            f"{refusal} ONNX Runtime cannot start on that one; check its number, and that CUDA and cuDNN suit "
            f"onnxruntime-gpu {onnxruntime.__version__}, or use --device cpu\n{printed.getvalue()}".strip()
        )
    return session


def open_onnx(path: Path, device: object, threads: int) -> Model:
    """Threads share out the patches, and ONNX Runtime gets none: its own spin between calls, and die in a fork."""
    with _loading(path):
        return _model_of(path, open_session(path, str(device), 1), threads)


def open_whole_image(path: Path, threads: int) -> onnxruntime.InferenceSession:
    with _loading(path):
        session = open_session(path, "cpu", threads)
        metadata = session.get_modelmeta().custom_metadata_map
    _geometry(path, metadata, is_ours=True)
    if metadata.get(KIND_KEY) != WHOLE_IMAGE:
        raise PatchmillError(f"{path} is no whole-image file; `patchmill export --whole-image` writes one")
    return session


def extract(session: onnxruntime.InferenceSession, gray: NDArray[np.uint8], most: int) -> tuple[Array, Array]:
    """The x and y in pixels, and the descriptors, that a whole-image file gives."""
    image = np.tile(gray / np.float32(255), (1, 3, 1, 1))
    given = {"image": image, "max_keypoints": np.array(most, np.int64), "min_score": np.array(0, np.float32)}
    (points,), (descriptors,) = session.run(["keypoints", "descriptors"], given)
    return (points + 1) / 2 * np.subtract(gray.shape[::-1], 1), descriptors


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    if is_damaged(path.read_bytes()):
        raise PatchmillError(
            f"{path} is damaged: it fails its checksum; {RESTORE}. To change a model on purpose, load and save it "
            "with an ONNX tool, which drops the checksum"
        )
    try:
        yield
    except PatchmillError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no type, and it decodes a name only when asked for it
        raise PatchmillError(f"ONNX Runtime cannot load {path}: {str(error).strip()}") from error


def _model_of(path: Path, session: onnxruntime.InferenceSession, threads: int) -> Model:
    about = session.get_modelmeta()
    metadata = about.custom_metadata_map
    log_polar, radii = _geometry(path, metadata, about.producer_name == PRODUCER)
    if metadata.get(KIND_KEY) == WHOLE_IMAGE:
        raise PatchmillError(
            f"{path} is a whole-image file, which is for other programs; Patchmill cuts its own patches, so give it "
            "the model that the file was exported from, or an export without --whole-image"
        )
    on_gpu = CUDA in session.get_providers()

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
        if batch:  # a fixed batch must be whole, so the last one is filled up with repeats
            pieces = list(np.resize(values, (-(-len(values) // batch), batch, *values.shape[1:])))
        else:
            step = max(1, len(values) if on_gpu else CACHED_PIXELS // math.prod(patches.shape[2:]))
            pieces = np.split(values, range(step, len(values), step))
        workers = 1 if on_gpu else min(threads, len(pieces))
        described = ordered_map(run, pieces, workers, len(pieces)) if workers > 1 else map(run, pieces)
        return np.concatenate(list(described))[: len(values)]

    return Model(
        name=str(path),
        function=function,
        shape=(height, width) if height and width else None,
        log_polar=log_polar,
        radii=radii,
        detector=metadata["detector"] if metadata.get("detector") in DETECTORS else None,
        takes_masks=channels == 2,
        weights=metadata.get("weights_fingerprint"),
        arithmetic=f"onnx {metadata.get('precision')}" if has_seal(path.read_bytes()) else None,
        metadata=metadata,
        device="cpu",  # ONNX Runtime takes its input from the host, even for a GPU
        batch_pixels=GPU_PIXELS if on_gpu else min(GPU_PIXELS, threads * CPU_PIXELS),
        threads=threads,
    )


def _geometry(path: Path, metadata: dict[str, str], is_ours: bool) -> tuple[bool | None, Radii | None]:
    """A file without a checksum may be damaged unnoticed, so nothing in its metadata is taken on trust."""

    def damaged(key: str) -> PatchmillError:
        return PatchmillError(f"{path} has damaged metadata: its {key} cannot be {metadata.get(key)!r:.40}; {RESTORE}")

    def number(key: str) -> float:
        with suppress(KeyError, ValueError):
            if 0 <= (value := float(metadata[key])) < math.inf:
                return value
        raise damaged(key)

    if VERSION_KEY in metadata and number(VERSION_KEY) > VERSION:
        raise PatchmillError(
            f"{path} has model format version {metadata[VERSION_KEY]}, which is newer than the {VERSION} that this "
            "Patchmill reads; upgrade Patchmill"
        )
    for key, known in ("geometry", LOG_POLAR), ("detector", DETECTORS):
        if is_ours and metadata.get(key) not in (None, *known):  # others may mean something else by the word
            raise damaged(key)
    log_polar, inner, outer = LOG_POLAR.get(metadata.get("geometry", "")), "inner_radius_sigmas", "outer_radius_sigmas"
    if inner not in metadata and outer not in metadata:
        return log_polar, None
    if number(inner) >= number(outer):
        raise damaged(outer)
    return log_polar, (number(inner), number(outer))
