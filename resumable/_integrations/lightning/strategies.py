"""The strategies under which one rank can write the whole state."""

from __future__ import annotations

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    DDPStrategy,
    SingleDeviceStrategy,
    SingleDeviceXLAStrategy,
    XLAStrategy,
)

from ..._errors import UnsupportedError


def require_supported(trainer: object) -> None:
    if not isinstance(trainer, Trainer):
        raise UnsupportedError(
            f"Resumable is a callback for lightning.pytorch, and this trainer is from {type(trainer).__module__}. "
            "Import lightning.pytorch in place of pytorch_lightning."
        )
    strategy = trainer.strategy
    # DeepSpeed's strategy and others' are subclasses of DDP's that load checkpoints in their own way.
    loads_as_usual = strategy.lightning_restore_optimizer and not strategy.restore_checkpoint_after_setup
    on_xla = isinstance(strategy, (XLAStrategy, SingleDeviceXLAStrategy))
    if not isinstance(strategy, (SingleDeviceStrategy, DDPStrategy)) or on_xla or not loads_as_usual:
        raise UnsupportedError(
            f"Resumable does not support {type(strategy).__name__}, which keeps its checkpoints in its own way. Train "
            "on one device or with DDP, or remove the callback."
        )
