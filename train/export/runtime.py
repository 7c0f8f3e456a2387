"""Running an ONNX file."""

from pathlib import Path

import onnxruntime
import torch


def open_session(model: bytes | Path, on_gpu: bool = False) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # left to itself, it takes cores that SLURM did not grant
    options.log_severity_level = 4  # what goes wrong is raised as well
    cuda = {"CUDAExecutionProvider"}.intersection(onnxruntime.get_available_providers() if on_gpu else ())
    return onnxruntime.InferenceSession(model, options, providers=[*cuda, "CPUExecutionProvider"])
