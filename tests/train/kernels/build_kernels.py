"""Build, for a GPU that need not be here, every kernel that a training step launches, and print what came out.

python build_kernels.py ARCHITECTURE
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from patchmill.train import DescriptorNet
from patchmill.train.kernels.forward import fast_forward
from patchmill.train.kernels.stem import stem

POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int8: "*i8", torch.int64: "*i64"}
architecture = int(sys.argv[1])
built = {}


def build_instead_of_launching(kernel, *arguments, grid, warmup, **keywords):
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    signature, constants, aligned = {}, {}, {}
    for position, parameter in enumerate(kernel.params):
        value = values[parameter.name]
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name], aligned[position,] = POINTERS[value.dtype], [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "i32" if isinstance(value, int) else "fp32"
    if (key := repr((kernel.__name__, signature, constants))) not in built:
        source = ASTSource(kernel, signature, constants, aligned)
        binary = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        built[key] = {
            "name": kernel.__name__,
            "bf16": "*bf16" in signature.values(),
            "cubin_bytes": len(binary.asm["cubin"]),
            "shared_bytes": binary.metadata.shared,
            "tensor_cores": "mma" in binary.asm["ptx"],
        }


triton.JITFunction.run = build_instead_of_launching
for channels, wrap in (1, False), (2, True):
    net = DescriptorNet(channels=channels, wrap=wrap)
    fast_forward(net, torch.rand(2, channels, 64, 64), torch.bfloat16).sum().backward()
if architecture == 120:  # which has the least shared memory, as has sm_89; and float32 needs the most
    torch.Tensor.is_cuda = True
    stem(torch.rand(2, 2, 64, 64), net.body[0]).values.sum().backward()
print(json.dumps(list(built.values())))
