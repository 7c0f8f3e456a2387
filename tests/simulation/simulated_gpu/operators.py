"""CUDA's rules, applied to every operator that torch dispatches."""

import threading
from collections import Counter

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu import layouts
from simulated_gpu.faults import MIXED_DEVICES, UNSUPPORTED, fault
from simulated_gpu.memory import gpu_of, is_on_host, mark, mark_of, read_on_host, use
from simulated_gpu.streams import current_stream, gpu_index, thread

WAITING = {"_local_scalar_dense", "_unique2", "allclose", "bincount", "equal", "is_nonzero", "item", "masked_select"}
WAITING |= {"nonzero", "unique_dim"}
"""Their result, or its size, goes to the host."""
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
IDLE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
"""They launch nothing."""
NONDETERMINISTIC = {"_adaptive_avg_pool2d_backward", "grid_sampler_2d_backward", "histc", "median", "put_"}
NONDETERMINISTIC |= {"reflection_pad2d_backward", "upsample_bilinear2d_backward"}

launches = Counter()
"""By operator or Triton kernel. An operator counts once, though some launch several kernels."""


class Gpu(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which spares importing it

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        keywords, name = keywords or {}, operator.overloadpacket.__name__
        if thread.quiet or operator.is_view:
            return operator(*arguments, **keywords)
        if name == "set_":  # as when a tensor is loaded or unpickled
            result = operator(*arguments, **keywords)
            return result if mark_of(result) else mark(result, None)
        if (device := keywords.get("device")) is not None and device.type == "cuda":
            return mark(operator(*arguments, **keywords | {"device": torch.device("cpu")}), gpu_index(device))

        inputs = _tensors_in([*arguments, *keywords.values()])
        on_host, on_gpu = list(filter(is_on_host, inputs)), [t for t in inputs if gpu_of(t) is not None]
        for tensor in on_host:
            read_on_host(tensor)
        if not on_gpu:
            result = operator(*arguments, **keywords)
            for tensor in _tensors_in([result]) if on_host else ():
                if not mark_of(tensor):
                    mark(tensor, None)
            return result
        return _run_on_gpu(operator, name, arguments, keywords, on_host, on_gpu)


def _run_on_gpu(operator, name, arguments, keywords, on_host, on_gpu):
    gpu, written = gpu_of(on_gpu[0]), _written_by(operator, arguments, keywords)
    stream = current_stream(gpu)
    if name == "copy_":
        blocking = on_host and not (arguments[2:] or [keywords.get("non_blocking")])[0]
        wait = "a blocking copy_" if blocking else None
    elif name in INDEXING and gpu_of(arguments[0]) is not None:
        masked = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        wait = "indexing by a mask or by the host's indices" if masked or any(t.ndim for t in on_host) else None
    else:
        wait = name if name in WAITING else None
        # A scalar on the host is passed by value.
        if any(gpu_of(t) != gpu for t in on_gpu) or any(t.ndim for t in on_host) or any(map(is_on_host, written)):
            fault(MIXED_DEVICES, f"expected all tensors to be on the same device, in {operator}")
    if name in NONDETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        fault(UNSUPPORTED, f"{operator} has no deterministic kernel")
    if name in ("mm", "bmm", "addmm") and not on_gpu[0].is_floating_point():
        fault(UNSUPPORTED, f"{operator} has no kernel for integers")
    if name not in IDLE:
        launches[name] += 1
        for tensor in on_gpu:
            use(tensor, stream)

    result = _compute(operator, name, arguments, keywords)
    layouts.check(name, arguments, result)
    for tensor in (*_tensors_in([result]), *written):
        if not mark_of(tensor):
            mark(tensor, gpu)
    for tensor in written:
        mark_of(tensor).written = stream.tick()
    if wait:
        stream.synchronize(wait)
    return result


def _compute(operator, name, arguments, keywords):
    if name.startswith("convolution") and arguments[0].dtype == torch.bfloat16:
        # As tensor cores do: exact products, float32 sums, one rounding. Most CPUs are also far quicker so.
        result = operator(*(a.float() if isinstance(a, Tensor) else a for a in arguments))
        return result.bfloat16() if name == "convolution" else tuple(r if r is None else r.bfloat16() for r in result)
    return operator(*arguments, **keywords)


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _written_by(operator, arguments, keywords):
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), arguments, strict=False)) | keywords
    return _tensors_in(given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write)


def watch_every_thread(_torch):
    """A dispatch mode belongs to one thread."""
    start = threading.Thread._bootstrap_inner

    def start_watched(self):
        with Gpu():
            start(self)

    threading.Thread._bootstrap_inner = start_watched
    Gpu().__enter__()
