"""Paddle's `.pdparams`, with the `.pdopt` and `.pdstates` beside it, in torch's names and layouts.

Paddle keeps a Linear weight as (in, out), and keys optimizer state by internal names such as `linear_0.w_0`.
"""

from __future__ import annotations

import math
import re
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from ..._format.damage import parsing
from ..._format.lazy import ComputedTensor, LazyTensor
from ..._format.tree import map_leaves
from ..._report import abridge
from ..._storage import Location
from ..found import WEIGHTS, Found
from ..recognize import is_tensor_dict
from .files import open_part, read_source

_NAMES = "StructuredToParameterName@@"
_SPLIT = "UnpackBigParamInfor@@"
_BUFFERS = {"_mean": "running_mean", "_variance": "running_var"}
_ACCUMULATOR = re.compile(
    r"(.+?)(?:_fp32_master_\d+)?_(velocity|moment1|moment2_max|moment2|beta[12]_pow)(?:_acc)?_\d+"
)
_MOMENTS = {
    "velocity": "momentum_buffer",
    "moment1": "exp_avg",
    "moment2": "exp_avg_sq",
    "moment2_max": "max_exp_avg_sq",
}
_SETTINGS = ("lr", "momentum", "weight_decay", "betas", "eps")
_BETAS = [
    (a, b) for b in (0.999, 0.99, 0.98, 0.95, 0.995, 0.997, 0.9999, 0.9) for a in (0.9, 0.5, 0.8, 0.85, 0.95, 0.0)
]


def is_paddle(data: Any, file_name: str) -> bool:
    """Some published weights have lost their internal names, and must be transposed all the same."""
    if not is_tensor_dict(data):
        return isinstance(data, dict) and isinstance(data.get(_NAMES), dict)
    marked = _NAMES in data or file_name.endswith(".pdparams") or any(key.endswith("._variance") for key in data)
    return marked and any(isinstance(value, np.ndarray) for value in data.values())


def weights_beside(location: Location) -> Location | None:
    """The `.pdparams` that names the state in a `.pdopt`."""
    if not location.name.endswith(".pdopt"):
        return None
    weights = location.parent.child(location.name.removesuffix(".pdopt") + ".pdparams")
    return weights if weights.exists() else None


def translate(location: Location, data: dict[str, Any], resources: ExitStack) -> Found:
    found = Found({}, "Paddle", info={"checksums": False})
    with parsing(location):
        model = _Model(_arrays(data), data.get(_NAMES, {}))
        found.data[WEIGHTS] = model.weights
    if model.ambiguous:
        found.info["notes"] = [
            f"the file does not tell whether {abridge(model.ambiguous)} belong to Linear layers, which Paddle stores "
            "transposed; they were left as they are"
        ]
    if location.name.endswith(".pdparams"):
        stem, names = location.name.removesuffix(".pdparams"), location.parent.names()
        for name in (name for name in (f"{stem}.pdopt", f"{stem}.pdstates") if name in names):
            source = open_part(location.parent, name, location, resources)
            part = read_source(source, resources).data
            with parsing(source.name):
                rest = _optimizer(_arrays(part), model) if name.endswith(".pdopt") else part
                found.data |= {key: value for key, value in rest.items() if key not in found.data}
    return found


def _arrays(data: dict[str, Any]) -> dict[str, Any]:
    """The file's values, with arrays over a gigabyte put together again."""
    values = {key: value for key, value in data.items() if key not in (_NAMES, _SPLIT)}
    for key, split in data.get(_SPLIT, {}).items():
        values[key] = np.concatenate([values.pop(name) for name in split["slices"]]).reshape(split["OriginShape"])
    return values


def _array(value: Any) -> Any:
    """A tensor that is not at the top of a state dict is saved as its name and its values."""
    return value[1] if type(value) is tuple and len(value) == 2 and isinstance(value[1], np.ndarray) else value


def _tensor(value: Any, transpose: bool) -> Any:
    array = _array(value)
    if not isinstance(array, np.ndarray):
        return value
    tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if array.dtype == np.uint16 else None
    tensor = torch.from_numpy(array) if tensor is None else tensor
    return ComputedTensor(tensor.t().shape, tensor.dtype, tensor.t) if transpose else ComputedTensor.of(tensor)


class _Model:
    def __init__(self, values: dict[str, Any], internal: dict[str, str]) -> None:
        self.weights: dict[str, LazyTensor] = {}
        self.names: dict[str, str] = {}  # By internal name; buffers are left out.
        self.transposed: set[str] = set()
        self.ambiguous: list[str] = []
        self.buffers: set[str] = set()
        for key, value in values.items():
            prefix, dot, last = key.rpartition(".")
            name, theirs = prefix + dot + _BUFFERS.get(last, last), internal.get(key, key)
            if last == "weight" and np.ndim(_array(value)) == 2:
                rows, columns = _array(value).shape
                bias = _array(values.get(f"{prefix}{dot}bias"))
                # An automatic name gives the layer's class. Under a name of the user's, a Linear has its bias to show.
                layer = re.fullmatch(r"(\w+)_\d+\.w_\d+", theirs)
                fits_bias = getattr(bias, "shape", None) == (columns,) and (layer is None or rows != columns)
                if fits_bias or (layer and layer[1].endswith("linear") and layer[1] != "bilinear"):
                    self.transposed.add(theirs)
                elif rows == columns and "emb" not in theirs.lower():  # Any other shape is seen not to fit.
                    self.ambiguous.append(name)
            self.weights[name] = _tensor(value, theirs in self.transposed)
            if last in _BUFFERS:
                self.buffers.add(theirs)
            else:
                self.names.setdefault(theirs, name)


def _optimizer(values: dict[str, Any], model: _Model) -> dict[str, Any]:
    """The entry "optimizer", keyed by name. What has no torch name keeps its own, so a load reports it."""
    if "param_groups" in values:  # PLSC's own optimizers.
        states = {name: _plsc_state(state) for name, state in values["state"].items()}
        groups = [{**_settings(group), "params": group["params"]} for group in values["param_groups"]]
    else:
        states = {}
        for key, value in values.items():
            if match := _ACCUMULATOR.fullmatch(key):
                states.setdefault(match[1], {})[_MOMENTS.get(match[2], match[2])] = value
            elif isinstance(_array(value), np.ndarray):
                states[key] = {"unknown": value}
        groups = [{**_settings({"lr": values.get("LR_Scheduler")}), "params": list(states)}]
    named, renamed = {}, {}
    for theirs, state in states.items():
        usable = _count_steps(state)
        renamed[theirs] = model.names.get(theirs, theirs) if usable else theirs
        named[renamed[theirs]] = {key: _moment(value, theirs in model.transposed) for key, value in state.items()}
    for group in groups:
        kept = (name for name in group["params"] if name not in model.buffers)
        group["params"] = [renamed.get(name) or model.names.get(name, name) for name in kept]
    rest = {"paddle_scheduler": values["LR_Scheduler"]} if "LR_Scheduler" in values else {}
    return {"optimizer": {"state": named, "param_groups": groups}, **rest}


def _moment(value: Any, transposed: bool) -> Any:
    return _tensor(value, transposed and np.ndim(_array(value)) == 2)


def _plsc_state(state: dict[str, Any]) -> dict[str, Any]:
    state = {key: value for key, value in state.items() if key != "master_param"}
    return {"momentum_buffer": state["exp_avg"]} if state.keys() - {"step"} == {"exp_avg"} else state


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    settings = {key: group[key] for key in _SETTINGS if group.get(key) is not None}
    if isinstance(settings.get("lr"), dict):  # A scheduler.
        settings["lr"] = settings["lr"].get("last_lr")
    settings = map_leaves(settings, lambda leaf: leaf.item() if isinstance(leaf, np.generic) else leaf)
    return {key: value for key, value in settings.items() if isinstance(value, (int, float, tuple, list))}


def _count_steps(state: dict[str, Any]) -> bool:
    """Adam keeps `beta ** (step + 1)` rather than the step, and no betas. False if no usual pair gives its powers."""
    if "beta2_pow" not in state:
        return True
    first, second = (float(np.ravel(_array(state.pop(f"beta{n}_pow")))[0]) for n in (1, 2))
    if "step" in state:
        return True
    for beta1, beta2 in _BETAS:
        # Once a power has underflowed, its correction is 1 for any larger step too.
        count = round(math.log(max(second, 1e-38)) / math.log(np.float32(beta2)))
        if count >= 1 and all(
            math.isclose(beta**count, power, rel_tol=1e-5 * count, abs_tol=1e-30)
            for beta, power in ((beta1, first), (beta2, second))
        ):
            state["step"] = count - 1
            return True
    return False


def read_folder(folder: Location, names: list[str], resources: ExitStack) -> Found | None:
    """None unless the folder has just one `.pdparams`."""
    files = [name for name in names if name.endswith(".pdparams")]
    if len(files) != 1:
        return None
    data = read_source(open_part(folder, files[0], folder, resources), resources).data
    return translate(folder.child(files[0]), data, resources) if is_paddle(data, files[0]) else None
