"""What the trainers' plug-ins have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from ..._distributed.group import Group, world
from ..._distributed.parts import keep_local_parts
from ..._distributed.shares import divide
from ..._engine import Engine
from ..._errors import UnsupportedError, warn
from ..._format.native import Encoded, encode
from ..._format.snapshot import Snapshot
from ..._plan.options import Options
from ..._report import Change, LoadReport, summarize


def engine_on_all_ranks() -> Engine:
    return Engine(dist.group.WORLD if world()[1] > 1 else None)


def resume_options(keywords: Mapping[str, Any]) -> Options:
    """`load`'s options, checked when the plug-in is built rather than at the first resume."""
    options = Options.parse(**keywords)
    if options.dry_run:
        raise ValueError("With dry_run the trainer would count on from the checkpoint, with nothing restored.")
    return options


def gathered(capture: Callable[[], Snapshot], group: Group) -> Encoded | None:
    """Every rank's state on rank 0, and None on the others. Rank 0's tensors are still the live ones."""
    encoded = group.agree(lambda: encode(capture()))
    share = divide(encoded, group.agree(lambda: keep_local_parts(encoded)), group, keep_one_file=True)
    if share.shard is not None:
        raise UnsupportedError(
            "This state is sharded across ranks, and so cannot be kept in the trainer's own checkpoint. Use DDP, or "
            "train without the plug-in. Nothing was written."
        )
    return share.state


def spoiled(report: LoadReport, changes: Sequence[Change], source: object) -> LoadReport:
    """The report with differences that only the plug-in knows of, which are warned of as a load's are."""
    if not changes:
        return report
    warn(f"Resuming from {source}, with these differences:\n{summarize(changes)}")
    return LoadReport(report.found, False, [*report.changes, *changes])
