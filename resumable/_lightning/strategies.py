"""The strategies under which one rank can write the whole state."""

from __future__ import annotations

from lightning.pytorch.strategies import (
    DDPStrategy,
    SingleDeviceStrategy,
    SingleDeviceXLAStrategy,
    Strategy,
    XLAStrategy,
)

from .._errors import UnsupportedError


def require_supported(strategy: Strategy) -> None:
    # DeepSpeed's strategy and others' are subclasses of DDP's that load checkpoints in their own way.
    loads_as_usual = strategy.lightning_restore_optimizer and not strategy.restore_checkpoint_after_setup
    on_xla = isinstance(strategy, (XLAStrategy, SingleDeviceXLAStrategy))
    if not isinstance(strategy, (SingleDeviceStrategy, DDPStrategy)) or on_xla or not loads_as_usual:
        raise UnsupportedError(
            f"Resumable does not support {type(strategy).__name__}, which keeps its checkpoints in its own way. Train "
            "on one device or with DDP, or remove the callback."
        )
