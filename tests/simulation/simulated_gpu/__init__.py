"""A simulated GPU for a CPU build of torch. Values are real: "on the GPU" is a mark on a CPU storage.

| module      | job                                                                              |
|-------------|----------------------------------------------------------------------------------|
| `faults`    | what can go wrong, and the record of it                                          |
| `streams`   | streams and events, as vector clocks                                             |
| `memory`    | the marks, the races that they reveal, and how many bytes the GPU holds         |
| `operators` | CUDA's rules for each of torch's operators                                       |
| `layouts`   | the copies that a tensor's layout costs                                          |
| `tensors`   | making tensors on the GPU, and moving them                                      |
| `runtime`   | `torch.cuda`, and NCCL                                                           |
| `twins`     | the Triton kernels in plain torch                                                |
| `libraries` | Triton's launches, and DALI's GPU mode                                           |
| `steps`     | where training's steps begin and end, since some faults are faults only in those |

It cannot see inside cuDNN, NCCL, DALI or `torch.compile`, and its times mean nothing.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

GPUS = int(os.environ.get("SIMULATED_GPUS", 1))
MEMORY = int(float(os.environ.get("SIMULATED_GIB", 80)) * 2**30)

PATCHES = {
    "torch": ["tensors.patch_torch", "runtime.patch_torch", "operators.watch_every_thread"],
    "triton": ["libraries.patch_triton"],
    "patchmill.pipeline.stores.dali": ["libraries.patch_dali"],
    "patchmill.train.step": ["steps.watch_trainer"],
    "patchmill.train.recorder": ["steps.watch_recorder"],
}
"""What to call with each module, once it has been imported."""


class _AfterImport:
    """So that a process imports no more under the simulated GPU than it would on a real one."""

    def __init__(self):
        self.finding = set()

    def find_spec(self, name, *_):
        if name not in PATCHES or name in self.finding:
            return None
        self.finding.add(name)
        spec = find_spec(name)
        self.finding.remove(name)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            for home, function in (patch.split(".") for patch in PATCHES[name]):
                getattr(import_module(f"simulated_gpu.{home}"), function)(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def plug_in():
    sys.meta_path.insert(0, _AfterImport())


def is_plugged_in():
    return any(isinstance(finder, _AfterImport) for finder in sys.meta_path)
