"""DeepSpeed's ZeRO folders, as one model and one optimizer whose state goes by name.

ZeRO lays the parameters of a group end to end in a flat buffer, and each rank saves its part of the buffer's float32
weights and moments. Stages 1 and 2 cut the whole buffer into one part for each rank. Stage 3 cuts each parameter.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.modules import versions_of, with_versions
from ..._errors import UnsupportedError
from ..._format.damage import damaged, parsing
from ..._format.lazy import ComputedTensor, LazyTensor, Transfer, fill
from ..._format.tensors import copy_overlap, is_shape, is_sharded
from ..._format.tree import Record, without_secrets
from ..._storage import Location
from ..found import Found
from ..recognize import is_optimizer
from . import hugging_face
from .files import open_part, read_source
from .views import View

_LATEST = "latest"  # The file that names the newest checkpoint's subfolder.
_FILE = re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt")
_MODEL_PARALLEL = re.compile(r".*(mp_rank_(?!00_)\d+|layer_\d+|expert_\d+).*_states\.pt")
# Keys of the model's file that only say how the checkpoint is laid out.
_LAYOUT_KEYS = {
    *("module", "optimizer", "lr_scheduler", "buffer_names", "param_shapes", "shared_params", "frozen_param_shapes"),
    *("frozen_param_fragments", "sparse_tensor_module_names", "dp_world_size", "mp_world_size", "ds_version"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info"),
}


class _Joined(LazyTensor):
    """A tensor whose values are some flat pieces, end to end."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, pieces: list[View]) -> None:
        super().__init__(shape, dtype)
        self.pieces = pieces

    @classmethod
    def of(cls, shape: Sequence[int], flats: Sequence[View], start: int = 0) -> _Joined:
        """The values from `start` on in these flat tensors, taken as one."""
        pieces, wanted = [], math.prod(shape)
        for flat in flats:
            if (count := min(wanted, flat.shape[0] - start)) > 0:
                pieces.append(flat.narrow(start, count))
                wanted -= count
            start = max(0, start - flat.shape[0])
        if wanted or len({flat.dtype for flat in flats}) != 1:
            raise ValueError("the ranks' parts do not make up a whole tensor")
        return cls(shape, flats[0].dtype, pieces)

    def transfers_into(self, target: Tensor) -> Iterator[Transfer]:
        return zip(self.pieces, target.detach().view(-1).split([piece.shape[0] for piece in self.pieces]), strict=True)

    @classmethod
    def fill(cls, transfers: Sequence[tuple[_Joined, Tensor]]) -> None:
        in_place: list[Transfer] = []
        for joined, target in (transfer for transfer in transfers if transfer[0].pieces):
            if target.is_contiguous() and not is_sharded(target) and target.shape == joined.shape:
                in_place += joined.transfers_into(target)
            else:
                copy_overlap(target, joined.read())
        fill(in_place)


class _Buffer(NamedTuple):
    """One rank's part of a flat buffer."""

    weights: View
    state: Mapping[str, Any]  # The optimizer's, for the part as if it were one parameter.
    group: int  # Stage 3 may spread a group over several buffers.


class _Shard:
    """What one rank saved of the optimizer."""

    def __init__(self, name: str, data: Any) -> None:
        self.name = name
        with parsing(name):
            zero = data["optimizer_state_dict"]
            stage, counts = zero.get("zero_stage", 1), zero["partition_count"]
            self.stage = int(stage["args"][0] if isinstance(stage, Record) else stage)  # An enum's member.
            self.world_size = max(counts) if isinstance(counts, list) else int(counts)
            self.paddings = zero.get("param_alignment_paddings")  # By buffer, the gap after each parameter.
            self.scaler = _as_grad_scaler(zero.get("loss_scaler"))
            flats = zero["fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"]
            if not all(isinstance(flat, View) and len(flat.shape) == 1 for flat in flats):
                raise ValueError("its weights are not flat buffers")
            self.groups, states = _groups_and_states(zero, len(flats))
            self.buffers = [_Buffer(flat, *state) for flat, state in zip(flats, states, strict=True)]
            self.steps = [float(_scalar(buffer.state.get("step", 0))) for buffer in self.buffers]


def _as_grad_scaler(scaler: Any) -> dict[str, Any] | None:
    """The dynamic loss scale of fp16, as a `GradScaler`'s state dict. A static one is a setting of the code."""
    if not isinstance(scaler, Record) or "scale_window" not in scaler:
        return None
    factor, window = float(scaler["scale_factor"]), int(scaler["scale_window"])
    if not factor > 1 or window < 1:
        raise ValueError("its loss scale cannot grow")
    steps_without_overflow = int(scaler["cur_iter"]) - int(scaler["last_overflow_iter"]) - 1
    return {
        "scale": float(scaler["cur_scale"]),
        "growth_factor": factor,
        "backoff_factor": 1 / factor,
        "growth_interval": window,
        "_growth_tracker": max(0, steps_without_overflow - 1) % window,  # DeepSpeed grows it a step after the window.
    }


def _groups_and_states(zero: Mapping[str, Any], count: int) -> tuple[list[Any], list[tuple[Any, int]]]:
    """Each group's settings, and each buffer's state and group."""
    base = zero.get("base_optimizer_state", zero.get("optimizer_state_dict", [{}] * count))
    if isinstance(base, list):  # With elastic_checkpoint there are no settings.
        step = {"step": zero["base_optimizer_state_step"]} if "base_optimizer_state_step" in zero else {}
        base = {"state": dict(enumerate(base)), "param_groups": [{"params": [i], **step} for i in range(count)]}
    groups, states = base["param_groups"], []
    for index, group in enumerate(groups):
        step = {"step": group["step"]} if "step" in group else {}  # Some fused optimizers count here.
        states += [(state and step | state, index) for state in (base["state"].get(key, {}) for key in group["params"])]
    left_out = ("params", "param_names", "step")
    return [{key: value for key, value in group.items() if key not in left_out} for group in groups], states


def _scalar(value: Any) -> Any:
    return value.read() if isinstance(value, LazyTensor) else value


class _Folder:
    """The files of one checkpoint."""

    def __init__(self, folder: Location, names: list[str], resources: ExitStack) -> None:
        self.folder, self.names, self.resources = folder, names, resources
        self.found = Found({}, "DeepSpeed")

    def open(self, name: str) -> Any:
        source = open_part(self.folder, name, self.folder, self.resources)
        return self.found.include(read_source(source, self.resources))

    def read(self) -> Found:
        if any(map(_MODEL_PARALLEL.fullmatch, self.names)):
            raise self.refusal("tensor, pipeline or expert parallelism")
        if "offloaded_tensors" in self.names:
            raise self.refusal("its optimizer offloaded to NVMe")
        is_partitioned = any(re.fullmatch(r"zero_pp_rank_.*_model_states\.pt", name) for name in self.names)
        name = _model_file(0) if is_partitioned else "mp_rank_00_model_states.pt"
        shards = self.shards() if any(name.endswith("_optim_states.pt") for name in self.names) else []
        if shards and shards[0].stage == 3:
            name = _model_file(0)
        model = self.open(name)
        with parsing(self.folder.child(name)):
            if model.get("mp_world_size", 1) != 1 or model.get("ds_autoep_layers") or model.get("autoep_layers"):
                raise self.refusal("tensor, pipeline or expert parallelism")
            if model.get("param_shapes") is not None:
                self.join(model, shards or self.shards())
            else:  # Without ZeRO this one file has it all.
                self.found.data |= {"model": model["module"], "optimizer": model.get("optimizer")}
            rest = {key: value for key, value in model.items() if key not in _LAYOUT_KEYS}
            rest |= {"scheduler": model.get("lr_scheduler"), "ds_config": without_secrets(model.get("ds_config"))}
            data = self.found.data | {key: value for key, value in rest.items() if key not in self.found.data}
            self.found.data = {key: value for key, value in data.items() if value is not None}
            self.found.info["versions"] = {"deepspeed": str(model.get("ds_version", "unknown"))}
            if is_optimizer(optimizer := data.get("optimizer")):
                _mark_decoupling(optimizer["param_groups"], model.get("ds_config"))
        return self.found

    def refusal(self, feature: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.folder} was written by DeepSpeed with {feature}, which cannot be read without it. Load it with "
            "DeepSpeed, save the whole model's weights from there, and pass those."
        )

    def shards(self) -> list[_Shard]:
        prefix = "bf16_" if any(name.startswith("bf16_zero_pp_rank_") for name in self.names) else ""

        def shard(rank: int) -> _Shard:
            name = f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            return _Shard(str(self.folder.child(name)), self.open(name))

        shards = [first := shard(0)]
        for other in map(shard, range(1, first.world_size)):
            if (other.stage, other.world_size, other.steps) != (first.stage, first.world_size, first.steps):
                raise damaged(other.name, f"it is from another save than {first.name}")
            shards.append(other)
        return shards

    def join(self, model: Mapping[str, Any], shards: list[_Shard]) -> None:
        stage, trained = shards[0].stage, dict[str, LazyTensor]()
        self.found.format = f"DeepSpeed ZeRO-{stage} on {len(shards)} rank{'s' * (len(shards) > 1)}"
        groups = [{**settings, "params": [], "param_names": []} for settings in shards[0].groups]
        states, unknown = dict[int, Any](), set[str]()
        if len(model["param_shapes"]) != len(shards[0].buffers):
            raise damaged(shards[0].name, "it is from another model than the files beside it")
        for index, shapes in enumerate(model["param_shapes"]):
            parts = [shard.buffers[index] for shard in shards]
            places = _Places(shapes, shards, index)
            trained |= places.split([part.weights for part in parts])
            by_key = {key: _split_state(key, parts, places) for key in parts[0].state}
            unknown |= {key for key, by_name in by_key.items() if by_name is None}
            for name in shapes:
                groups[parts[0].group]["params"].append(len(states))
                groups[parts[0].group]["param_names"].append(name)
                states[len(states)] = {key: by_name[name] for key, by_name in by_key.items() if by_name}
        frozen = self.frozen(model, len(shards)) if stage == 3 else {}
        self.found.data["model"] = _state_dict(model, trained | frozen, is_partitioned=stage == 3)
        if shards[0].scaler:
            self.found.data["scaler"] = shards[0].scaler
        if unknown:
            keys = ", ".join(sorted(map(str, unknown)))
            self.found.info["notes"] = [f"the optimizer is left out, as its {keys} cannot be split among parameters"]
        else:
            state = {position: some for position, some in states.items() if some}
            self.found.data["optimizer"] = {"state": state, "param_groups": groups}

    def frozen(self, model: Mapping[str, Any], world_size: int) -> dict[str, LazyTensor]:
        """In stage 3 each rank has a file of the model too, with its part of each frozen parameter."""
        shapes, parts = model.get("frozen_param_shapes") or {}, list[dict[str, View]]()
        for rank in range(world_size):
            theirs = self.open(_model_file(rank)) if rank else model
            with parsing(self.folder.child(_model_file(rank))):
                if theirs.get("global_steps") != model.get("global_steps"):
                    raise damaged(self.folder.child(_model_file(rank)), "it is from another save than rank 0's")
                parts.append({name: theirs["frozen_param_fragments"][name] for name in shapes})
        return {name: _Joined.of(shape, [part[name] for part in parts]) for name, shape in shapes.items()}


def _model_file(rank: int) -> str:
    return f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


class _Places:
    """Where the parameters of one buffer lie in the ranks' parts."""

    def __init__(self, shapes: Mapping[str, Any], shards: list[_Shard], index: int) -> None:
        if not all(isinstance(name, str) and is_shape(shape) for name, shape in shapes.items()):
            raise ValueError("a parameter has no name or shape")
        self.shapes, self.cuts_parameters = shapes, shards[0].stage == 3
        sizes, ranks = [math.prod(shape) for shape in shapes.values()], len(shards)
        if self.cuts_parameters:
            sizes = [math.ceil(size / ranks) for size in sizes]
        elif shards[0].paddings:
            sizes = [size + gap for size, gap in zip(sizes, shards[0].paddings[index], strict=True)]
        self.bounds = [0, *accumulate(sizes)]
        lengths, needed = [shard.buffers[index].weights.shape[0] for shard in shards], self.bounds[-1]
        if self.cuts_parameters:
            unfit = [shard.name for shard, length in zip(shards, lengths, strict=True) if length != needed]
        else:  # The buffer is padded to a multiple of twice the number of ranks.
            unfit = [] if 0 <= sum(lengths) - needed < 2 * ranks else [shard.name for shard in shards]
        if unfit:
            raise damaged(" or ".join(unfit[:4]), "its size does not fit the model beside it")

    def split(self, flats: list[View]) -> dict[str, LazyTensor]:
        tensors: dict[str, LazyTensor] = {}
        for (name, shape), start, end in zip(self.shapes.items(), self.bounds, self.bounds[1:], strict=False):
            if self.cuts_parameters:
                tensors[name] = _Joined.of(shape, [flat.narrow(start, end - start) for flat in flats])
            else:
                tensors[name] = _Joined.of(shape, flats, start)
        return tensors


def _split_state(key: str, parts: list[_Buffer], places: _Places) -> dict[str, Any] | None:
    """One kind of the optimizer's state by parameter. None if it is neither a scalar nor one value for each weight."""
    values = [part.state.get(key) for part in parts]
    if isinstance(first := values[0], View) and not first.shape:  # Each parameter counts its steps in its own tensor.
        scalar = first.read()
        return {name: ComputedTensor.of(scalar) for name in places.shapes}
    if first is None or isinstance(first, (int, float)):
        return dict.fromkeys(places.shapes, first)
    flats = [value for value in values if isinstance(value, View) and len(value.shape) == 1]
    lengths = [part.weights.shape[0] for part in parts]
    padding = sum(flat.shape[0] for flat in flats) - sum(lengths)  # The weights are saved without it.
    if len(flats) != len(parts) or not 0 <= padding < 2 * len(parts) or not first.dtype.is_floating_point:
        return None
    return places.split([flat.narrow(0, length) for flat, length in zip(flats, lengths, strict=True)])


def _state_dict(model: Mapping[str, Any], parameters: dict[str, LazyTensor], *, is_partitioned: bool) -> Any:
    """The module's state dict, with whole float32 weights in the place of its rounded copies or empty stand-ins."""
    module, buffers, weights = model["module"], set(model.get("buffer_names") or ()), {}
    originals = dict(model.get("shared_params") or {})
    # Older versions list no ties, but a tied weight is one tensor in the module's state dict.
    by_tensor = {id(module[name]): name for name in parameters if name in module and not is_partitioned}
    for name, value in module.items():
        names = (name, originals.get(name), by_tensor.get(id(value)))
        if original := next((name for name in names if name in parameters), None):
            weights[name] = parameters[original]
        elif name in buffers and isinstance(value, LazyTensor) and value.dtype in (torch.float16, torch.bfloat16):
            weights[name] = ComputedTensor(value.shape, torch.float32, value.read)
        elif not (is_partitioned and name not in buffers and getattr(value, "shape", None) == (0,)):
            weights[name] = value
    weights |= {name: value for name, value in parameters.items() if name not in weights}
    return with_versions(weights, versions_of(module) or {})


def _mark_decoupling(groups: list[dict[str, Any]], config: Any) -> None:
    """DeepSpeed's "Adam" is AdamW unless its configuration says otherwise, and its groups do not tell."""
    chosen = config.get("optimizer") or {} if isinstance(config, dict) else {}
    kind = str(chosen.get("type")).lower()
    for group in groups if kind in ("adam", "adamw") else ():
        if group.get("weight_decay"):
            decouples = kind == "adamw" or bool(chosen.get("params", {}).get("adam_w_mode", True))
            group.setdefault("decoupled_weight_decay", decouples)


def notes_on_one_file(data: Any) -> list[str]:
    """What to tell somebody who has passed a file of a ZeRO folder that holds no whole weights."""
    if not isinstance(data, dict) or "ds_version" not in data:
        return []
    module = data.get("module")
    has_stand_ins = isinstance(module, dict) and any(getattr(item, "shape", None) == (0,) for item in module.values())
    is_part = has_stand_ins or "optimizer_state_dict" in data
    return ["this is one rank's part of a DeepSpeed checkpoint; pass its folder"] if is_part else []


def read_folder(folder: Location, names: list[str], resources: ExitStack) -> Found | None:
    """The checkpoint in this folder, or in the subfolder that its file `latest` names."""
    if any(map(_FILE.fullmatch, names)):
        return _Folder(folder, names, resources).read()
    if _LATEST not in names or folder.child(_LATEST).is_dir():
        return None
    latest = open_part(folder, _LATEST, folder, resources)
    tag = latest.read(0, min(latest.size, 256)).decode("utf-8-sig", "replace").strip()
    inside = folder.child(tag).names() if tag in names and folder.child(tag).is_dir() else []
    if not any(map(_FILE.fullmatch, inside)):
        # People delete the large subfolder of a Trainer's checkpoint, and keep its weights.
        if hugging_face.weight_files(names) or not re.fullmatch(r"[\w.=-]+", tag):
            return None
        raise damaged(folder, f"its file {_LATEST} names {tag!r}, which is no checkpoint's folder in it")
    found = _Folder(folder.child(tag), inside, resources).read()
    hugging_face.add_training_state(found, folder, names, resources)
    return found
