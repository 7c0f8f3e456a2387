"""Upload, LZ4 inflation and dequantisation as a DALI pipeline. Importing this imports DALI, which takes a second.

A whole batch is one DALI sample: DALI's cost for each sample would outweigh a patch's pixels.
"""

import threading
import warnings
from contextlib import nullcontext

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from nvidia.dali.data_node import DataNode
from nvidia.dali.tensors import TensorListCPU
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from patchmill.ingest.corpus.lz4_blocks import compress
from patchmill.ingest.corpus.manifest import Encoding
from patchmill.ingest.corpus.sample import VALID
from patchmill.pipeline.stores.decoding import Parcel, Staged, decoded, empty_rows

PIXEL_TYPES = {"uint8": types.UINT8, "float16": types.FLOAT16, "float32": types.FLOAT}
TRIAL_ROWS = 32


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


def trial_batch(encoding: Encoding, pinned: bool) -> tuple[Staged, Staged]:
    """Made-up patches, plain and as LZ4 blocks. A corpus's own may lie far away, or hide a fused multiply-add."""
    random, plain = np.random.default_rng(0), empty_rows(encoding, TRIAL_ROWS, pinned=pinned)
    for array in (tensor.numpy() for tensor in plain):
        array[...] = (
            random.integers(0, 256, array.shape) if array.dtype == np.uint8 else random.normal(size=array.shape)
        )
    pixels = plain[0].numpy()
    pixels[::2, 1:] = pixels[::2, :1]  # something for LZ4 to find

    blocks, slots = compress(pixels), empty_rows(encoding, TRIAL_ROWS, pinned=pinned, blocks=True)[0]
    for slot, block in zip(slots.numpy(), blocks, strict=True):
        slot[: len(block)] = np.frombuffer(block, np.uint8)
    return Staged(plain), Staged([slots, *plain[1:]], np.array([len(block) for block in blocks], np.int64))


class DaliDecoder:
    """`send` returns once DALI has finished, and it is a fetching thread that waits, not the trainer.

    So the staged buffers outlive the upload, and any stream may read the patches. When their tensor is dropped, DALI
    lets the GPU finish its queued work, on a thread of its own, before it reuses the memory.
    """

    def __init__(self, encoding: Encoding, device: torch.device) -> None:
        """It is trusted only once it has given torch's very bits, on this device and encoding."""
        self.device, self.takes_blocks, self._turn = device, inflates(encoding, device), threading.Lock()
        with warnings.catch_warnings():
            # DALI asks for NPP and cuFFT, which none of these operators use.
            warnings.filterwarnings("ignore", ".*no longer shipped with CUDA runtime")
            self._pipeline = define_pipeline(encoding, device)
            self._pipeline.build()
        plain, blocks = trial_batch(encoding, pinned=device.type == "cuda")
        found, wanted = self.send(blocks if self.takes_blocks else plain).decode(), decoded(plain.tensors)
        if (found.device, found.dtype) != (device, wanted.dtype) or not torch.equal(found.cpu(), wanted):
            raise ValueError("it decoded a trial batch differently from torch")

    def send(self, staged: Staged) -> Parcel:
        # DALI takes pinned memory to belong to the thread's current device.
        with self._turn, torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            inputs = {
                name: TensorListCPU(tensor.numpy()[None], is_pinned=tensor.is_pinned())
                for name, tensor in pipeline_inputs(staged).items()
            }
            (output,) = self._pipeline.run(**inputs)
            patches = from_dlpack(output[0])
        return Parcel(lambda: patches)
