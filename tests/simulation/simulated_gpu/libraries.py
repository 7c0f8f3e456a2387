"""The libraries that would talk to the GPU themselves."""

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from simulated_gpu import twins
from simulated_gpu.faults import MIXED_DEVICES, UNSUPPORTED, fault
from simulated_gpu.memory import gpu_of, mark, mark_of, use
from simulated_gpu.operators import launches
from simulated_gpu.streams import current_stream, host, quiet, thread


def patch_triton(triton):
    def launch(kernel, *arguments, grid, warmup, **keywords):
        tensors, stream = [value for value in arguments if isinstance(value, torch.Tensor)], current_stream()
        for tensor in tensors:
            if gpu_of(tensor) != thread.gpu:
                fault(MIXED_DEVICES, f"{kernel.__name__} got a tensor that is not on the current GPU")
            if not tensor.is_contiguous():
                fault(UNSUPPORTED, f"{kernel.__name__} got a strided tensor, but sees only its address")
            use(tensor, stream)
        launches[kernel.__name__] += 1
        with quiet(), _disable_current_modes():
            twins.run(kernel.__name__, *arguments, **keywords)
        for tensor in tensors:  # any of them may have been written
            mark_of(tensor).written = stream.tick()

    triton.JITFunction.run = launch


def patch_dali(decoder):
    """The product's graph in DALI's CPU mode, behind the reference LZ4 library, which inflates in nvCOMP's place."""
    import lz4.block

    define, tensor_list, from_dlpack = decoder.define_pipeline, decoder.TensorListCPU, decoder.from_dlpack

    class OnGpu:
        def __init__(self, encoding, device):
            self.encoding, self.gpu, self.pipeline = encoding, device.index, define(encoding, torch.device("cpu"))
            self.build = self.pipeline.build

        def run(self, **inputs):
            if "offsets" in inputs:
                data, offsets, sizes = (np.array(inputs.pop(name)[0]) for name in ("pixels", "offsets", "sizes"))
                blocks = (data[start : start + size] for start, size in zip(offsets, sizes, strict=True))
                raw = bytearray().join(lz4.block.decompress(block, self.encoding.patch_bytes) for block in blocks)
                pixels = np.frombuffer(raw, self.encoding.pixels).reshape(1, len(sizes), 1, *self.encoding.shape)
                inputs["pixels"] = tensor_list(pixels)
            (output,) = self.pipeline.run(**inputs)
            patches = mark(from_dlpack(output[0]), self.gpu)
            # DALI has finished, and it waits for the whole GPU before it reuses the memory.
            host.learn(current_stream(self.gpu).clock)
            mark_of(patches).streams = _EveryStream()
            return [[patches]]

    decoder.define_pipeline = lambda e, device: OnGpu(e, device) if device.type == "cuda" else define(e, device)
    decoder.TensorListCPU = lambda array, is_pinned: tensor_list(array)
    decoder.from_dlpack = lambda output: output if isinstance(output, torch.Tensor) else from_dlpack(output)


class _EveryStream(set):
    def __contains__(self, _stream):
        return True
