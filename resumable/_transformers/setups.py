"""The set-ups that are refused, and the arguments whose change makes a run go on differently."""

from __future__ import annotations

import enum
from typing import Any

import torch
from transformers import Trainer
from transformers.utils import is_sagemaker_mp_enabled

from .._errors import UnsupportedError
from .._format.tensors import is_sharded
from .._report import Change, brief

# A change in one of these moves the place in the data that a number of steps stands for.
BATCHING = ("train_batch_size", "gradient_accumulation_steps", "dataloader_drop_last", "world_size")
_ARGUMENTS = (
    "train_sampling_strategy",
    "max_grad_norm",
    "label_smoothing_factor",
    "neftune_noise_alpha",
    "average_tokens_across_devices",
    "bf16",
    "fp16",
    "tf32",
)
_ENDLESS_SCHEDULES = ("constant", "constant_with_warmup", "inverse_sqrt", "reduce_lr_on_plateau", "greedy")


def require_supported(trainer: Trainer) -> None:
    args = trainer.args
    several_nodes_save = args.save_on_each_node and args.world_size > 1
    setups = {
        "DeepSpeed": trainer.is_deepspeed_enabled or args.deepspeed,
        "FSDP": trainer.is_fsdp_enabled or args.fsdp,
        "XLA": args.device.type == "xla",
        "SageMaker model parallelism": is_sagemaker_mp_enabled(),
        "a model that is sharded across ranks": any(map(is_sharded, model_of(trainer).parameters())),
        "save_on_each_node": several_nodes_save,
        "enable_jit_checkpoint with several processes": args.enable_jit_checkpoint and args.world_size > 1,
    }
    if refused := [name for name, in_use in setups.items() if in_use]:
        raise UnsupportedError(
            f"{type(trainer).__name__} does not support {' or '.join(refused)}. It works in one process, and with DDP "
            "on a folder that all ranks share. Turn that off, or use the stock Trainer."
        )


def model_of(trainer: Trainer) -> torch.nn.Module:
    """Without DDP's wrapper."""
    assert trainer.model is not None  # The constructor has seen to it.
    return trainer.model


def settings(trainer: Trainer) -> dict[str, Any]:
    """As plain data. Rates and decay are not here: the optimizer's own are compared."""
    args, max_steps = trainer.args, trainer.state.max_steps
    found = {name: getattr(args, name) for name in (*BATCHING, *_ARGUMENTS)}
    found["train_batch_size"] = trainer.state.train_batch_size if args.auto_find_batch_size else args.train_batch_size
    found["lr_scheduler_type"] = args.lr_scheduler_type
    found["lr_scheduler_kwargs"] = repr(args.lr_scheduler_kwargs or {})
    found["warmup_steps"] = args.get_warmup_steps(max_steps)
    found["max_steps"] = None if args.lr_scheduler_type in _ENDLESS_SCHEDULES else max_steps
    return {name: value.value if isinstance(value, enum.Enum) else value for name, value in found.items()}


def changed_settings(saved: dict[str, Any], live: dict[str, Any]) -> list[Change]:
    return [
        Change("setting", "args", name, f"{brief(saved[name])} saved, {brief(value)} here, which is used")
        for name, value in live.items()
        if saved.get(name, value) != value
    ]
