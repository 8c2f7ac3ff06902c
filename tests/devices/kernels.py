"""What torch's GPU kernels refuse, and which of them make the host wait."""

from functools import cache
from importlib.resources import files

import torch
import yaml
from torch import Tensor

_READ_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def check_kernel(kind, op, args):
    """Raise as a device of this ``kind`` would, for an operator below autograd."""
    name = op.overloadpacket.__name__
    if name.startswith("mkldnn"):
        raise RuntimeError(f"{name} runs only on the CPU")
    if name.startswith("_scaled_dot_product"):  # a real device picks a kernel of its own
        return
    if kind == "mps":
        if op.name().removeprefix("aten::") in _missing_on_mps():
            raise NotImplementedError(f"{op.name()} is not implemented for the MPS device")
        if name.startswith("index_add") and args[0].dtype == torch.int64:
            raise RuntimeError("index_add on MPS takes no int64")
    elif torch.are_deterministic_algorithms_enabled() and _is_unordered(op, name, args):
        raise RuntimeError(f"{name} does not have a deterministic implementation")


def waits(op, args, kwargs):
    """Whether the host must have the operator's result, or its size, before it can go on."""
    name = op.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name == "_linalg_check_errors" or bool(_READ_BACK.intersection(op.tags))


def _is_unordered(op, name, args):
    """The cases that the documentation of ``torch.use_deterministic_algorithms`` lists."""
    if name == "bincount":
        return len(args) > 1 and isinstance(args[1], Tensor)
    if name in ("cumsum", "cumsum_"):
        return args[0].is_floating_point()
    if name == "nll_loss2d_forward":
        return args[3] != 0  # a reduction
    return name in ("histc", "kthvalue", "put_") or op.name().endswith("median.dim")


@cache
def _missing_on_mps():
    """The operators that the installed torch's own table gives a CPU kernel and no MPS one."""
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = {e["func"].split("(")[0]: e for e in yaml.load(table.read_text(), yaml.CSafeLoader)}

    def backends(entry):
        own = {key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")}
        delegate = entry.get("structured_delegate")
        return own | backends(entries[delegate]) if delegate else own

    return {
        name
        for name, entry in entries.items()
        if "CPU" in (keys := backends(entry))
        and not any(key == "MPS" or key.startswith("Composite") for key in keys)
    }
