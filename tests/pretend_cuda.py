"""Runs the CUDA path on a CPU: `with pretend_cuda(): train(...)`.

Tensors stay on the CPU, but each remembers the device that it was meant for. Mixing the two raises, in the backward
pass too, and so does anything that a CUDA graph cannot record. No CUDA kernel is tested. It also counts what is
slow on a real GPU: each time that the host waits for it, each graph, and the operations in one.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
READS = (aten._local_scalar_dense, aten.nonzero, aten.is_nonzero, aten._unique2, aten.masked_select)


def place(tensor):
    """Either "cpu" or "cuda"; or None for a tensor made inside torch, which fits both."""
    return getattr(tensor.untyped_storage(), "place", None)


def mark(tensor, where):
    tensor.untyped_storage().place = where
    return tensor


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_sparse]


class Gpu(TorchDispatchMode):
    """Checks each operation, and records those of a graph."""

    tape = None
    graphs = waits = operations = operations_in_graph = 0

    def wait(self, what):
        self.forbid_in_graph(what)
        self.waits += 1

    def forbid_in_graph(self, what):
        if self.tape is not None:
            raise RuntimeError(f"{what} inside a graph")

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, operation = kwargs or {}, function.overloadpacket
        places = {place(t) for t in tensors((args, kwargs)) if t.dim() or place(t) == "cuda"} - {None}
        if len(places) > 1:
            self.wait(f"{function} reads the host")
            if not (operation is aten.copy_ or (operation in INDEXING and place(args[0]) == "cuda")):
                raise RuntimeError(f"{function} mixes host and device tensors")
        if operation in READS or (operation in INDEXING and any(t.dtype == torch.bool for t in tensors(args[1]))):
            (self.wait if "cuda" in places else self.forbid_in_graph)(f"{function} reads back")
        self.operations += not function.is_view and operation is not aten._unsafe_view
        result = function(*args, **kwargs)
        for tensor in tensors(result):
            if place(tensor) is None and places:
                mark(tensor, "cuda" if "cuda" in places else "cpu")
        if self.tape is not None and not function.is_view:
            self.tape.append((function, args, kwargs, result))
        return result

    def cuda_graph(self, step):
        """The replay runs the recorded operations on the recorded memory, and no Python."""
        step()
        self.tape = tape = []
        before = self.operations
        try:
            step()
        finally:
            self.tape = None
        self.graphs += 1
        self.operations_in_graph = self.operations - before

        def replay():
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                for function, args, kwargs, result in tape:
                    for old, new in zip(tensors(result), tensors(function(*args, **kwargs)), strict=True):
                        old.copy_(new)

        return replay


class Devices(TorchFunctionMode):
    """Makes tensors that are asked for on "cuda" on the CPU, and has them say that they are on "cuda"."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (Tensor.device.__get__, Tensor.is_cpu.__get__) and place(args[0]) == "cuda":
            return torch.device("cuda") if function == Tensor.device.__get__ else False
        if function is Tensor.to and (target := torch._C._nn._parse_to(*args[1:], **kwargs))[0]:
            device, dtype, *_ = target
            if device.type != (place(args[0]) or "cpu"):
                self.gpu.forbid_in_graph("a copy between host and device")
                self.gpu.waits += not (target[2] and getattr(args[0], "pinned", False))
            return mark(args[0].to(dtype or args[0].dtype, copy=device.type != place(args[0])), device.type)
        if function is Tensor.pin_memory:
            (copy := mark(args[0].clone(), "cpu")).pinned = True
            return copy
        if function is torch.nn.functional.rms_norm:  # one kernel on a GPU
            before, result = self.gpu.operations, function(*args, **kwargs)
            self.gpu.operations = before + 1
            return result
        if function in (Tensor.cpu, Tensor.tolist, Tensor.new_tensor):
            self.gpu.waits += place(args[0]) == "cuda"
        if function is Tensor.cpu:
            return mark(args[0].clone(), "cpu")
        if function is Tensor.numpy and place(args[0]) == "cuda":
            raise TypeError("numpy() of a cuda tensor")
        if function in (Tensor.tolist, torch.tensor):
            self.gpu.forbid_in_graph("a copy between host and device")
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            self.gpu.waits += function is torch.tensor
            return mark(function(*args, **kwargs | {"device": "cpu"}), "cuda")
        result = function(*args, **kwargs)
        return mark(result, "cpu") if isinstance(result, Tensor) and not tensors((args, kwargs)) else result


@contextmanager
def pretend_cuda(has_bf16=True):
    gpu = Gpu()
    with ExitStack() as stack:
        stack.enter_context(patch("minigrpo.backend.device.choose_device", lambda name: torch.device("cuda")))
        stack.enter_context(patch("minigrpo.cuda.cuda_graph", gpu.cuda_graph))
        stack.enter_context(patch("torch.cuda.is_bf16_supported", lambda including_emulation: has_bf16))
        stack.enter_context(gpu)
        stack.enter_context(Devices(gpu))
        yield gpu
