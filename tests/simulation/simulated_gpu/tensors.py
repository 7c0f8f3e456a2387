"""Making and moving tensors. A CPU build refuses "cuda" before it dispatches, so these are replaced in Python."""

import functools

import torch
from torch import Tensor

from simulated_gpu import layouts
from simulated_gpu.faults import HOST_SYNC, MIXED_DEVICES, fault
from simulated_gpu.memory import gpu_of, mark, mark_of, read_on_host, true_device, use
from simulated_gpu.streams import current_stream, gpu_index, quiet, thread

CPU = torch.device("cpu")
FILLED = "empty", "zeros", "ones", "full"
FROM_VALUES = "tensor", "as_tensor"
OTHERS = "rand", "randn", "randint", "randperm", "arange", "linspace", "logspace", "eye", "from_numpy", "scalar_tensor"

_to, _numpy, _tolist, _deepcopy = Tensor.to, Tensor.numpy, Tensor.tolist, Tensor.__deepcopy__


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.gpu = _gpu_named(device)


def _gpu_named(device):
    return gpu_index(device) if device is not None and torch.device(device).type == "cuda" else None


def _factory(make, like=False):
    """`like`: it follows its first argument's device, unless it is given one."""

    @functools.wraps(make)
    def made(*arguments, **keywords):
        if thread.quiet or (like and keywords.get("device") is None):
            return make(*arguments, **keywords)
        if make.__name__ == "as_tensor" and isinstance(arguments[0], Tensor):
            return arguments[0].to(keywords.get("device") or arguments[0].device, keywords.get("dtype"))
        gpu, pinned = _gpu_named(keywords.get("device")), keywords.pop("pin_memory", False)
        if keywords.get("generator") is not None and getattr(keywords["generator"], "gpu", None) != gpu:
            fault(MIXED_DEVICES, f"the generator of {make.__name__} is on another device")
        if gpu is not None:
            keywords["device"] = CPU
            if make.__name__ in FROM_VALUES:
                current_stream(gpu).synchronize(f"torch.{make.__name__} on the GPU")
        with quiet():
            return mark(make(*arguments, **keywords), gpu, pinned)

    return made


def device(tensor):
    gpu = None if thread.quiet else gpu_of(tensor)
    return true_device(tensor) if gpu is None else torch.device("cuda", gpu)


def to(tensor, *arguments, copy=False, **keywords):
    if thread.quiet:
        return _to(tensor, *arguments, copy=copy, **keywords)
    target, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **keywords)
    target = arguments[0].device if arguments and isinstance(arguments[0], Tensor) else target
    options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
    if target is not None and target.type not in ("cpu", "cuda"):
        return _to(tensor, target, **options)
    here, there = gpu_of(tensor), gpu_of(tensor) if target is None else _gpu_named(target)
    if here == there:
        return _to(tensor, copy=copy, **options)

    stream = current_stream(there if here is None else here)
    if here is None:
        read_on_host(tensor)
    else:
        use(tensor, stream, blocking=not non_blocking)
    with quiet():
        moved = mark(_to(tensor, copy=True, **options), there, pinned=non_blocking and there is None)
    if not non_blocking:
        stream.synchronize("a blocking upload" if here is None else "a blocking download")
    elif there is None:
        mark_of(moved).written = stream.tick()
    elif here is None and not tensor.is_pinned() and layouts.batch_rows is not None and thread.drains is not None:
        fault(HOST_SYNC, "an upload from memory that is not pinned may wait for the GPU, though it is non_blocking")
    return moved


def numpy(tensor, force=False):
    if tensor.is_cuda and not force:
        fault(MIXED_DEVICES, "can't convert a tensor on the GPU to NumPy")
    return _read(functools.partial(_numpy, force=force), tensor)


def _read(how, tensor):
    if tensor.is_cuda:
        tensor = tensor.cpu()
    read_on_host(tensor)
    with quiet():
        return how(tensor)


def deepcopy(tensor, memo):
    gpu = gpu_of(tensor)
    with quiet():
        return mark(_deepcopy(tensor, memo), gpu)


def patch_torch(_torch):
    for name in (*FILLED, *FROM_VALUES, *OTHERS):
        setattr(torch, name, _factory(getattr(torch, name)))
    for name in (*FILLED, "rand", "randn"):
        setattr(torch, f"{name}_like", _factory(getattr(torch, f"{name}_like"), like=True))
    for name in FILLED:
        setattr(Tensor, f"new_{name}", _factory(getattr(Tensor, f"new_{name}"), like=True))
    torch.Generator = Generator

    Tensor.device = property(device)
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.to, Tensor.numpy, Tensor.__deepcopy__ = to, numpy, deepcopy
    Tensor.tolist = lambda tensor: _read(_tolist, tensor)
    Tensor.cpu = lambda tensor: to(tensor, CPU)
    Tensor.cuda = lambda tensor, device=None, **more: to(tensor, torch.device("cuda", gpu_index(device)), **more)
    Tensor.pin_memory = lambda tensor: mark(tensor.clone(), None, pinned=True)
    Tensor.is_pinned = lambda tensor: getattr(mark_of(tensor), "pinned", False)
    Tensor.record_stream = lambda tensor, stream: mark_of(tensor).streams.add(stream)
