"""The set-ups that are refused, and the settings whose change makes a run go on differently."""

from __future__ import annotations

import enum
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from transformers import PretrainedConfig, Trainer
from transformers.utils import is_sagemaker_mp_enabled
from xxhash import xxh3_64_hexdigest

from ... import Change, UnsupportedError, trainable
from ..interface import brief, clean_parameters, has_adapters, is_sharded, leaves, unwrapped
from .private import BATCH_SIZE

# Their product is the global batch.
SPLIT = ("train_batch_size", "gradient_accumulation_steps", "world_size")
_ARGUMENTS = (
    "train_sampling_strategy",
    "group_by_length",
    "max_grad_norm",
    "label_smoothing_factor",
    "neftune_noise_alpha",
    "average_tokens_across_devices",
    "bf16",
    "fp16",
    "tf32",
    "eval_strategy",  # Each evaluation draws from the global generator.
    "eval_delay",
    "metric_for_best_model",
    "greater_is_better",
)
# The keys of a model's or an adapter's config that have no bearing on how its training goes on.
_BOOKKEEPING = re.compile(
    r"_.*|.*(name_or_path|version|dtype)|init.*|output_.*|id2label|label2id|architectures|auto_mapping|revision"
    r"|use_cache|return_dict|inference_mode|task_specific_params"
)
_ENDLESS_SCHEDULES = ("constant", "constant_with_warmup", "inverse_sqrt", "reduce_lr_on_plateau", "greedy")


def require_supported(trainer: Trainer) -> None:
    args, fsdp = trainer.args, trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    setups = {
        "DeepSpeed": trainer.is_deepspeed_enabled or args.deepspeed,
        "FSDP1": fsdp is not None and fsdp.fsdp_version != 2,
        "XLA": args.device.type == "xla",
        "SageMaker model parallelism": is_sagemaker_mp_enabled(),
        "tensor parallelism": trainer.get_tp_size() > 1,
        "a model that was sharded before training": fsdp is None and is_split(model_of(trainer)),
        "save_on_each_node": args.save_on_each_node and args.world_size > 1,
        "enable_jit_checkpoint with several processes": (
            getattr(args, "enable_jit_checkpoint", False) and args.world_size > 1
        ),
    }
    if refused := [name for name, in_use in setups.items() if in_use]:
        raise UnsupportedError(
            f"{type(trainer).__name__} does not support {' or '.join(refused)}. It works in one process, and with DDP "
            "or FSDP2 on a folder that all ranks share. Use one of those, or the stock Trainer."
        )


def is_split(model: torch.nn.Module) -> bool:
    return any(map(is_sharded, model.parameters()))


def model_of(trainer: Trainer) -> torch.nn.Module:
    """Without DDP's wrapper."""
    assert trainer.model is not None  # The constructor has seen to it.
    return trainer.model


def model_entry(trainer: Trainer) -> object:
    """A PEFT model's frozen base is checked at a resume, and not stored."""
    model = trainer.model_wrapped
    return trainable(model) if has_adapters(unwrapped(model)) else model


def batching(trainer: Trainer) -> dict[str, Any]:
    """The settings that decide which place in the data a number of steps stands for."""
    found = {name: getattr(trainer.args, name) for name in (*SPLIT, "dataloader_drop_last")}
    return found | {"train_batch_size": BATCH_SIZE(trainer)}


def settings(trainer: Trainer) -> dict[str, Any]:
    """As plain data. Rates and decay are not here: the optimizer's own are compared."""
    args, max_steps = trainer.args, trainer.state.max_steps
    found = batching(trainer) | {name: getattr(args, name) for name in _ARGUMENTS if hasattr(args, name)}
    found["lr_scheduler_type"] = args.lr_scheduler_type
    found["lr_scheduler_kwargs"] = repr(args.lr_scheduler_kwargs or {})
    found["warmup_steps"] = args.get_warmup_steps(max_steps)
    found["max_steps"] = None if args.lr_scheduler_type in _ENDLESS_SCHEDULES else max_steps
    found |= _configuration(unwrapped(model_of(trainer))) | _sample_of(trainer.train_dataset)
    return {name: value.value if isinstance(value, enum.Enum) else value for name, value in found.items()}


def _configuration(model: torch.nn.Module) -> dict[str, Any]:
    """Such as dropout, the number of heads or LoRA's alpha, which change no weight's shape."""
    configs = {"peft_config": {name: config.to_dict() for name, config in getattr(model, "peft_config", {}).items()}}
    if isinstance(config := getattr(model, "config", None), PretrainedConfig):
        configs["config"] = config.to_dict()
    return {
        f"model/{'.'.join(path)}": value
        for path, value in leaves(configs)
        if isinstance(value, (int, float, str)) and all(map(_matters, path))
    }


def _matters(key: object) -> bool:
    """Items of lists are left out, as some of those lists are made from sets."""
    return isinstance(key, str) and not _BOOKKEEPING.fullmatch(key)


def _sample_of(dataset: Any) -> dict[str, str]:
    """A few rows of a `datasets` table, as stored. They give away a split or a shuffle that had no seed."""
    table: Any = getattr(sys.modules.get("datasets"), "Dataset", ())
    if not isinstance(dataset, table):
        return {}
    rows = dataset.with_format("arrow")[:: len(dataset) // 8 + 1].to_pydict()
    return {"loader/train_dataset": f"rows with checksum {xxh3_64_hexdigest(repr(sorted(rows.items())).encode())}"}


def changed_settings(saved: dict[str, Any], live: dict[str, Any]) -> list[Change]:
    changes = []
    for key, value in live.items():
        if saved.get(key, value) != value:
            entry, _, name = key.partition("/") if "/" in key else ("args", "", key)
            detail = f"{brief(saved[key])} saved, {brief(value)} here, which is used"
            changes.append(Change("setting", entry, name, detail))
    return changes


class ClippingOrder:
    """The last bits of the gradients' norm depend on the order of its terms, so a run keeps the order that it had.

    `saved` is an earlier `names()`. It is followed only if the model's layers have changed places since.
    """

    def __init__(self, model: torch.nn.Module, saved: Sequence[str] = ()) -> None:
        places = {name: place for place, name in enumerate(saved)}
        live = [places[name] for name, _ in clean_parameters(model) if name in places]
        self._model, self._first = model, () if live == sorted(live) else saved

    def _parameters(self) -> dict[str, torch.nn.Parameter]:
        live = dict(clean_parameters(self._model))
        return {name: live[name] for name in self._first if name in live} | live

    def names(self) -> list[str]:
        return [name for name, parameter in self._parameters().items() if parameter.requires_grad]

    def clip(self, method: Callable[..., Any], parameters: Iterable[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        if self._first:
            places = {id(tensor): place for place, tensor in reversed([*enumerate(self._parameters().values())])}
            parameters = sorted(parameters, key=lambda tensor: places.get(id(tensor), len(places)))
        return method(parameters, *args, **kwargs)
