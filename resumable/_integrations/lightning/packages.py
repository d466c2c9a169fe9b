"""Lightning is published twice, as `lightning.pytorch` and as `pytorch_lightning`, each with classes of its own.

Our classes derive from those of both, and a test for one of Lightning's classes accepts either package's.
"""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from resumable import UnsupportedError

OLDEST = Version("2.5")
_REFUSED = ("DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")  # Subclasses of supported ones.
_NAMES = ("pytorch_lightning", "lightning.pytorch")


def _installed() -> list[ModuleType]:
    # Each package, when imported, points this module that they share at its own logger. The user's must keep it.
    shared = sys.modules.get("lightning_utilities.core.rank_zero") if any(map(sys.modules.get, _NAMES)) else None
    before = dict(vars(shared)) if shared else {}
    found, faults = [], []
    for name in _NAMES:
        try:
            found.append(import_module(name))
        except Exception as error:  # A broken copy of the package that the user does not import must not stop them.
            is_absent = isinstance(error, ModuleNotFoundError) and name.startswith(str(error.name))
            faults += [] if is_absent else [error]
    if shared:
        vars(shared).update(before)
    if found:
        return found
    absent = ModuleNotFoundError("resumable.lightning needs Lightning. Run `pip install lightning`.", name="lightning")
    raise faults[0] if faults else absent


_PACKAGES = _installed()


@cache
def classes(*paths: str) -> tuple[Any, ...]:
    """Each package's classes of these names, such as `"callbacks.Timer"`. One that a version lacks is left out."""
    places = (f"{package.__name__}.{path}".rpartition(".") for package in _PACKAGES for path in paths)
    found = (getattr(import_module(module), name, None) for module, _, name in places)
    return tuple(dict.fromkeys(filter(None, found)))


def package_of(trainer: object) -> Any:
    return next(package for package in _PACKAGES if isinstance(trainer, package.Trainer))


if TYPE_CHECKING:
    from lightning.pytorch import Callback
    from lightning.pytorch.plugins.io import TorchCheckpointIO
else:

    class Callback(*classes("Callback")):
        """A callback for the trainer of either package."""

    class TorchCheckpointIO(*classes("plugins.TorchCheckpointIO")):
        """A plug-in for the trainer of either package."""


__all__ = ["Callback", "TorchCheckpointIO", "classes", "is_sharded", "package_of", "require_supported"]


def is_sharded(strategy: object) -> bool:
    return isinstance(strategy, classes("strategies.ModelParallelStrategy"))


def _loads_as_usual(strategy: Any) -> bool:
    """Other packages' strategies derive from DDP's too, and may load checkpoints themselves."""
    return strategy.lightning_restore_optimizer and not strategy.restore_checkpoint_after_setup


def require_supported(trainer: Any) -> None:
    package, strategy = package_of(trainer), trainer.strategy
    if Version(package.__version__).release < OLDEST.release:
        raise UnsupportedError(
            f"Resumable needs {package.__name__} {OLDEST} or later, and this is {package.__version__}. Upgrade it, or "
            "remove the callback."
        )
    if is_sharded(strategy):
        return
    refused = next((kind for kind in _REFUSED if isinstance(strategy, classes(f"strategies.{kind}"))), None)
    replicates = isinstance(strategy, classes("strategies.SingleDeviceStrategy", "strategies.DDPStrategy"))
    if replicates and not refused and _loads_as_usual(strategy):
        return
    name = " as a ".join(dict.fromkeys(filter(None, [type(strategy).__name__, refused])))
    raise UnsupportedError(
        f"Resumable does not support {name}, which keeps its checkpoints in its own way. Train on one device, with DDP "
        "or with FSDP2 under ModelParallelStrategy, or remove the callback."
    )
