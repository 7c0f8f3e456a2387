"""Upload, LZ4 inflation and dequantisation as a DALI pipeline. Importing this imports DALI, which takes a second.

A whole batch is one DALI sample: DALI's cost for each sample would outweigh a patch's pixels.
"""

import threading
import warnings
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.data_node import DataNode
from nvidia.dali.tensors import TensorListCPU
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from patchmill.ingest.corpus.manifest import Encoding
from patchmill.ingest.corpus.sample import VALID
from patchmill.pipeline.decoders.staging import Staged
from patchmill.pipeline.stores.store import DecoderError

PIXEL_TYPES = {"uint8": types.UINT8, "float16": types.FLOAT16, "float32": types.FLOAT}


def inflates(encoding: Encoding, device: torch.device) -> bool:
    """DALI can inflate only on a GPU."""
    return encoding.codec == "lz4" and device.type == "cuda"


def define_pipeline(encoding: Encoding, device: torch.device) -> Pipeline:
    """From `pipeline_inputs` to float32 (N, channels, height, width)."""

    def host(name: str) -> DataNode:
        return fn.external_source(name=name, no_copy=True)

    def uploaded(name: str) -> DataNode:
        return host(name).gpu() if device.type == "cuda" else host(name)

    # The dynamic executor gives each output away, where the older ones overwrite it a few runs later.
    pipeline = Pipeline(
        batch_size=1,
        num_threads=1,
        device_id=device.index if device.type == "cuda" else None,
        prefetch_queue_depth=1,
        exec_dynamic=True,
    )
    with pipeline:
        pixels = uploaded("pixels")
        if inflates(encoding, device):
            pixels = fn.decoders.inflate(
                pixels,
                chunk_offsets=host("offsets"),
                chunk_sizes=host("sizes"),
                shape=[1, *encoding.shape],
                dtype=PIXEL_TYPES[encoding.pixels],
                check_output_size=True,
            )
        if encoding.pixels == "float16":
            pixels = fn.cast(pixels, dtype=types.FLOAT)
        values = pixels * uploaded("step") + uploaded("low")  # an operator each, so they cannot fuse
        if encoding.channels == 2:
            values = fn.cat(values, uploaded("mask") * (1 / VALID), axis=1)
        pipeline.set_outputs(values)
    return pipeline


def pipeline_inputs(staged: Staged) -> dict[str, Tensor]:
    """Pixels and masks are views of what was staged, so they are uploaded straight from its pinned memory."""
    pixels, ranges, *mask = staged.tensors
    low, step = ranges.T.contiguous()[:, :, None, None, None]
    inputs = {"low": low, "step": step} | ({"mask": mask[0][:, None]} if mask else {})
    if staged.block_sizes is None:
        return inputs | {"pixels": pixels[:, None]}
    offsets = torch.arange(0, pixels.numel(), pixels.shape[1], dtype=torch.int32)
    sizes = torch.from_numpy(staged.block_sizes.astype(np.int32))
    return inputs | {"pixels": pixels.view(-1), "offsets": offsets, "sizes": sizes}


@dataclass(frozen=True)
class FinishedParcel:
    patches: Tensor

    def decode(self) -> Tensor:
        return self.patches


class DaliDecoder:
    """`send` returns once DALI has finished, and it is a fetching thread that waits, not the trainer.

    So the staged buffers outlive the upload, and any stream may read the patches. When their tensor is dropped, DALI
    lets the GPU finish its queued work, on a thread of its own, before it reuses the memory.
    """

    name = "dali"

    def __init__(self, encoding: Encoding, device: torch.device) -> None:
        self.encoding, self.device, self.takes_blocks = encoding, device, inflates(encoding, device)
        self._turn = threading.Lock()
        self._pipeline: Pipeline | None = None
        with warnings.catch_warnings():
            # DALI asks for NPP and cuFFT, which none of these operators use.
            warnings.filterwarnings("ignore", ".*no longer shipped with CUDA runtime")
            self._built()

    def send(self, staged: Staged) -> FinishedParcel:
        if len(staged.tensors[0]) == 0:  # a rank may have no rows, and DALI refuses an empty sample
            return FinishedParcel(torch.empty(0, self.encoding.channels, *self.encoding.shape, device=self.device))
        # DALI takes pinned memory to belong to the thread's current device.
        with self._turn, torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            try:
                inputs = {
                    name: TensorListCPU(tensor.numpy()[None], is_pinned=tensor.is_pinned())
                    for name, tensor in pipeline_inputs(staged).items()
                }
                (output,) = self._built().run(**inputs)
                return FinishedParcel(from_dlpack(output[0]))
            except Exception as error:  # DALI's C++ errors arrive as several of Python's
                self._pipeline = None  # it cannot run again
                raise DecoderError(f"DALI raised {type(error).__name__}: {error}") from error

    def close(self) -> None:
        with self._turn:
            self._pipeline = None

    def _built(self) -> Pipeline:
        if self._pipeline is None:
            self._pipeline = define_pipeline(self.encoding, self.device)
            self._pipeline.build()
        return self._pipeline
