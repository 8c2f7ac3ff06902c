"""A pretend CUDA or MPS device, so that device tests run on any machine.

The maths runs on the CPU. A tensor whose storage is marked reports the device and obeys its rules,
and Lightning finds the device as it would a real one. The kernels' own rounding, streams and
collectives are not imitated, so this finds faults and cannot prove that there are none.
"""

import traceback
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch._dynamo  # it inspects torch.Generator as it loads
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.devices.kernels import check_kernel, waits

_Generator, _autocast_init = torch.Generator, torch.autocast.__init__
_autocast_enabled = torch.is_autocast_enabled
# These take tensors of any devices, and compute nothing.
_NEUTRAL = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "__reduce_ex__", "device"}
_NEUTRAL |= {"__repr__", "__format__", "untyped_storage", "result_type", "is_set_to"}
_FIRST_DECIDES = {"view_as", "expand_as", "reshape_as"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _is_marked(tensor):
    plain = tensor.layout in (torch.strided, torch.sparse_coo)
    return plain and hasattr(_storage(tensor), "on_pretend_device")


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _Kernels(TorchDispatchMode):
    """Sees the operators behind one call on the device, those of a backward pass too."""

    def __init__(self, owner):
        super().__init__()
        self.owner = owner

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        check_kernel(self.owner.device.type, op, args)
        if waits(op, args, kwargs or {}):
            self.owner.wait(op.name())
        return op(*args, **kwargs or {})


class PretendDevice(TorchFunctionMode):
    """Enter it through :func:`pretend`.

    Attributes:
        waits: For each time that host and device waited for each other, the cause and the place.
        touched: Whether anything has used the device, if only to read its generator.
    """

    def __init__(self, kind):
        super().__init__()
        self.device, self.waits, self.touched = torch.device(kind, 0), [], False

    def wait(self, cause):
        frames = (frame for frame, _ in traceback.walk_stack(None))
        ours = next((f for f in frames if f.f_globals["__name__"].startswith("imbtrain")), None)
        self.waits.append((cause, ours and f"{ours.f_globals['__name__']}:{ours.f_lineno}"))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _NEUTRAL:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "register_hook" and _is_marked(args[0]):
            return function(args[0], lambda grad: args[1](self._mark(grad)))
        if not self._runs_on_device(name, args, kwargs):
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        if name == "tolist":
            self.wait(name)
        if name in _FROM_DATA and isinstance(args[0], Tensor) and name != "new_tensor":
            return self._move("to", args[0], self.device, dtype=kwargs.get("dtype"))
        with _Kernels(self):
            result = function(*args, **kwargs)
        for tensor in _tensors(list(result) if isinstance(result, tuple) else result):
            self._mark(tensor)
        return result

    def _names_device(self, device):
        return torch.device(device).type == self.device.type

    def _mark(self, tensor):
        if self.device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        self.touched = _storage(tensor).on_pretend_device = True
        return tensor

    def _attribute(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
        if not _is_marked(tensor):
            return value
        if name == "grad" and value is not None:
            return self._mark(value)
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{self.device.type}"
        return self.device if name == "device" else value

    def _move(self, name, tensor, *args, **kwargs):
        source = _is_marked(tensor)
        target, dtype = {"cpu": False, "cuda": True}.get(name, source), None
        for value in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(value, Tensor):
                target, dtype = _is_marked(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device):
                target = self._names_device(value)
        if source != target:
            self._cross(source, dtype, kwargs.get("non_blocking") or any(a is True for a in args))
        moved = tensor.to(
            dtype or tensor.dtype,
            copy=source != target or kwargs.get("copy", False),
            memory_format=kwargs.get("memory_format", torch.preserve_format),
        )
        return self._mark(moved) if target else moved

    def _cross(self, from_device, dtype, non_blocking):
        if self.device.type == "mps":
            if from_device and dtype == torch.float64:
                raise TypeError("MPS cannot move and cast to float64 in one call")
            if non_blocking and self._asked_by_imbtrain():
                raise RuntimeError("A non_blocking copy on MPS may read memory that was freed")
        if from_device or not non_blocking:
            self.wait("a copy to the host" if from_device else "a blocking copy to the device")

    @staticmethod
    def _asked_by_imbtrain():
        modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))
        return next(name for name in modules if name != __name__).startswith("imbtrain")

    def _runs_on_device(self, name, args, kwargs):
        """Where a call runs, if its arguments may meet. Any ``device=`` becomes the CPU."""
        tensors = _tensors((args, kwargs))
        strays = [tensor for tensor in tensors if not _is_marked(tensor)]
        on_device = len(strays) < len(tensors)
        if kwargs.get("device") is not None:
            on_device, kwargs["device"] = self._names_device(kwargs["device"]), "cpu"
        elif name == "copy_":
            on_device = _is_marked(args[0])
            if len(strays) == 1:
                self._cross(not on_device, args[0].dtype, kwargs.get("non_blocking"))
        elif name in _FIRST_DECIDES or name == "new_tensor":
            on_device = _is_marked(args[0])
        elif name in ("__getitem__", "__setitem__"):
            on_device = self._check_indexing(*args)
        elif on_device and not name.startswith(("_foreach", "_fused")):
            self._check_scalars(name, strays)
        if on_device and name in _FROM_DATA and not isinstance(args[name == "new_tensor"], Tensor):
            self._cross(False, None, False)
        generator = kwargs.get("generator")
        if generator is not None and self._names_device(generator.device) != on_device:
            raise RuntimeError(f"{name}: the generator is on another device")
        return on_device

    def _check_scalars(self, name, strays):
        if any(tensor.ndim for tensor in strays):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        # These copy whole tensors, and make no exception for a scalar on the CPU.
        if strays and name in ("stack", "cat"):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if self.device.type == "mps" and any(t.dtype == torch.float64 for t in strays):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    def _check_indexing(self, tensor, index, value=None):
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [part for part in parts if isinstance(part, list) or getattr(part, "ndim", 0)]
        marked = [isinstance(part, Tensor) and _is_marked(part) for part in arrays]
        on_device = _is_marked(tensor)
        if any(marked) and not on_device:
            raise RuntimeError("indices should be either on cpu or on the same device")
        if on_device and not all(marked):
            self._cross(False, None, False)
        if isinstance(value, Tensor) and _is_marked(value) != on_device:
            if arrays and value.ndim:
                raise RuntimeError("index_put: expected all tensors to be on the same device")
            self._cross(not on_device, tensor.dtype, False)
        return on_device


class _AnyGenerator(type(_Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _Generator)


class _PlacedGenerator(_Generator, metaclass=_AnyGenerator):
    device = None

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.device = torch.device(device)


def _torch_patches(mode):
    kind = mode.device.type

    def touch(*_):
        mode.touched = True

    def on_cpu(device_type):
        return "cpu" if device_type == kind else device_type

    def autocast(self, device_type, *args, **kwargs):
        _autocast_init(self, on_cpu(device_type), *args, **kwargs)

    yield patch("torch.Generator", _PlacedGenerator)
    yield patch.object(torch.autocast, "__init__", autocast)
    yield patch("torch.is_autocast_enabled", lambda *kinds: _autocast_enabled(*map(on_cpu, kinds)))
    generator_calls = dict.fromkeys(("get_rng_state", "set_rng_state", "manual_seed"), touch)
    yield patch.multiple(f"torch.{kind}", device_count=lambda: 1, **generator_calls)
    yield patch("torch.cuda.is_available", lambda: False)  # or torch would call the driver


def _lightning_patches(device):
    name = f"{device.type.upper()}Accelerator"
    found = {
        "is_available": staticmethod(lambda: True),
        "auto_device_count": staticmethod(lambda: 1),
        "parse_devices": staticmethod(lambda _: [0]),
        "get_parallel_devices": staticmethod(lambda _: [device]),
        "setup_device": lambda *_: None,
    }
    for package in ("lightning.pytorch", "lightning.fabric"):
        yield patch.multiple(f"{package}.accelerators.{name}", **found)


@contextmanager
def pretend(kind):
    """Within this, the machine seems to have one ``"cuda"`` or ``"mps"`` device."""
    mode = PretendDevice(kind)
    with ExitStack() as stack:
        for change in (*_torch_patches(mode), *_lightning_patches(mode.device)):
            stack.enter_context(change)
        yield stack.enter_context(mode)
