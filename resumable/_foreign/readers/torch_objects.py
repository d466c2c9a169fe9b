"""What torch's own names in a pickle stand for: tensors of every age, modules and optimizers."""

from __future__ import annotations

import re
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from ..._compat.modules import with_versions
from ..._errors import UnsupportedError
from ..._format import arrays
from ..._format.lazy import ComputedTensor, LazyTensor, realize
from ..._format.tensors import DTYPES, is_shape
from ..._format.tree import Record
from ..recognize import SUBCLASS
from .builder import Builder, Maker
from .pickles import Call, Global

_STORAGE_DTYPES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"},
    **{"ComplexDouble": "complex128", "ComplexFloat": "complex64"},
    **{"QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32"},
}
_STORAGE = re.compile(r"torch(?:\.\w+)?\._?(\w+)Storage")
_MODULE_FIELDS = {"_parameters", "_buffers", "_modules"}


def storage_dtype(kind: Any) -> torch.dtype:
    match = _STORAGE.fullmatch(kind.name) if type(kind) is Global else None
    if match is None:
        raise ValueError("a storage has no type")
    if match[1] not in _STORAGE_DTYPES:
        raise UnsupportedError(f"The checkpoint holds a {kind.name}. Save it again with such tensors dequantized.")
    return DTYPES[_STORAGE_DTYPES[match[1]]]


def _view(builder: Builder, args: Any, dtype: Any = None, bits: Any = None) -> LazyTensor:
    storage, offset, shape, stride = args[0], *map(builder.value, args[1:4])
    if type(storage) is Call:  # Outside torch.save, each storage is a small file of its own.
        storage = builder.embedded(storage)
    if storage is None or (not shape and not storage.size):  # An empty tensor had no sizes before torch 0.4.
        return ComputedTensor.of(torch.empty(0, dtype=storage.dtype if storage else torch.float32, device="cpu"))
    if type(offset) is not int:
        raise ValueError("a tensor has an impossible offset")
    dtype = dtype or storage.dtype
    flags = [flag for flag in ("conj", "neg") if bits and bits.get(flag)]
    if flags and not (dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)):
        raise ValueError(f"a tensor of {dtype} is marked as negated or conjugate")
    return builder.views.make(storage.blob, dtype, storage.start + offset * dtype.itemsize, shape, stride, *flags)


def _tensor(builder: Builder, call: Call) -> LazyTensor:
    return _view(builder, call.args, None, builder.value(call.args[6]) if len(call.args) > 6 else None)


def _tensor_with_dtype(builder: Builder, call: Call) -> LazyTensor:
    dtype, *bits = map(builder.value, call.args[6:8])
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"The checkpoint holds {dtype.type_name}, a dtype that this torch lacks. Upgrade torch.")
    return _view(builder, call.args, dtype, *bits)


def _variable(builder: Builder, call: Call) -> Any:
    """A parameter or variable gave its data as the first argument or, up to torch 0.3, as the first of its state."""
    if type(call.state) is tuple and len(call.state) == 4:
        return _view(builder, call.state)
    return builder.value((call.state if type(call.state) is tuple and len(call.state) == 5 else call.args)[0])


def _subclass(builder: Builder, call: Call) -> Any:
    function, cls, args, state = call.args
    tensor = builder.value(Call(function, args))
    # A wrapper such as DTensor has no data of its own.
    return Record(builder.name(cls), {**builder.fields(state), SUBCLASS: True}) if type(tensor) is Record else tensor


def _from_other_device(builder: Builder, call: Call) -> LazyTensor:
    data, dtype = map(builder.value, call.args[:2])
    lazy = ComputedTensor.of(torch.from_numpy(data)) if isinstance(data, np.ndarray) else data
    if not isinstance(lazy, LazyTensor) or not (dtype == lazy.dtype or dtype in (torch.bfloat16, torch.float16)):
        raise ValueError("a tensor from another device has no data of its type")
    return lazy if dtype == lazy.dtype else ComputedTensor.of(lazy.read().to(dtype))


def _special(builder: Builder, form: str, parts: list[Any]) -> torch.Tensor:
    builder.spend_on_tensors(parts)
    return arrays.put_together(form, realize(parts))


def _sparse(builder: Builder, call: Call) -> torch.Tensor:
    layout, data = map(builder.value, call.args)
    parts = [*data, None][:4]  # Old files do not say whether a COO tensor is coalesced.
    if not is_shape(parts[2 if layout == "torch.sparse_coo" else 3]):
        raise ValueError("a sparse tensor has an impossible shape")
    return _special(builder, layout, parts)


def _quantized(builder: Builder, call: Call) -> torch.Tensor:
    _, scale, zero, *axis = builder.value(call.args[4])
    if isinstance(scale, list):
        scale, zero = torch.tensor(scale, dtype=torch.float64, device="cpu"), torch.tensor(zero, device="cpu")
    return _special(builder, "quantized", [_view(builder, call.args), scale, zero, *axis])


def _size(builder: Builder, call: Call) -> torch.Size:
    sizes = builder.value(call.args[0]) if call.args else ()
    if not all(type(n) is int and abs(n) < 2**63 for n in sizes):
        raise ValueError("a size is not made of integers")
    return torch.Size(sizes)


def _device(builder: Builder, call: Call) -> Any:
    text = ":".join(str(builder.value(part)) for part in call.args[:2])
    try:
        return torch.device(text)
    except (RuntimeError, ValueError):  # An accelerator that needs a plug-in.
        return text


def _compiled(builder: Builder, call: Call) -> Any:
    return builder.value(call.args[0]) if call.args else _module_state(builder, builder.attributes(call.state))


def _first_argument(builder: Builder, call: Call) -> Any:
    return builder.value(call.args[0])


MAKERS: dict[str, Maker] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": _first_argument,
    "torch._utils._rebuild_parameter_with_state": _first_argument,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_xla_tensor": _from_other_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_other_device,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_other_device,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.tensor._rebuild_from_type": _subclass,
    "torch.nn.parameter.Parameter": _variable,
    "torch.autograd.variable.Variable": _variable,
    "torch.Tensor": _variable,
    **{f"torch.{device}{kind}Tensor": _variable for device in ("", "cuda.") for kind in _STORAGE_DTYPES},
    "torch.storage._load_from_bytes": lambda builder, call: builder.value(builder.embedded(call)),
    "torch._dynamo.eval_frame.OptimizedModule": _compiled,
    "torch.Size": _size,
    "torch.device": _device,
    "torch.serialization._get_layout": _first_argument,
    "torch.torch_version.TorchVersion": _first_argument,
}


def unknown_object(builder: Builder, call: Call) -> Any:
    """A module or optimizer, told by its attributes, as its state dict. Any other object as a record."""
    # A traced GraphModule passes its attributes as an argument.
    fields = builder.attributes(call.args[0] if call.state is None and call.args else call.state)
    if fields.keys() >= _MODULE_FIELDS and all(type(fields[key]) is Call for key in _MODULE_FIELDS):
        return _module_state(builder, fields)
    if type(fields.get("state")) is Call and type(fields.get("param_groups")) is list:
        return _optimizer_state(builder, builder.name(call.target), fields)
    return builder.record(call)


def _module_state(builder: Builder, fields: dict[Any, Any]) -> OrderedDict[str, Any]:
    """What `state_dict()` would return, from a module's attributes, which are still nodes."""
    weights = with_versions({}, {})  # Versions belong to the classes, so the file has none.
    unsaved = builder.value(fields.get("_non_persistent_buffers_set")) or ()
    for kind in ("_parameters", "_buffers"):
        for name, node in builder.attributes(fields[kind]).items():
            if node is not None and not (kind == "_buffers" and name in unsaved):
                weights[str(name)] = builder.value(node)
    for name, node in builder.attributes(fields["_modules"]).items():
        child = builder.value(node)
        if isinstance(child, OrderedDict):
            builder.spend(len(str(name)) * len(child))
            weights.update((f"{name}.{key}", value) for key, value in child.items())
    return weights


def _optimizer_state(builder: Builder, name: str, fields: dict[Any, Any]) -> dict[str, Any]:
    """What `state_dict()` would return, plus the class's name. The parameters are noted, to be named later."""
    groups = [dict(group) for group in builder.value(fields["param_groups"])]
    builder.optimizers.append([(group, list(group["params"])) for group in groups])
    indices: dict[int, int] = {}
    for group in groups:
        group["params"] = [indices.setdefault(id(parameter), len(indices)) for parameter in group.pop("params")]
    state = {}
    for key, node in builder.pairs(fields["state"]):
        key = builder.value(key)
        state[indices[id(key)] if id(key) in indices else builder.key(key)] = builder.value(node)
    return {"state": state, "param_groups": groups, "type": name.rpartition(".")[2]}
