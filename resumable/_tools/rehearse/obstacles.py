"""Why a rehearsal could not get as far as a comparison."""

from __future__ import annotations

import os
import shlex
from typing import Any

from ..._report import abridge
from .files import files_in
from .servers import UNWATCHED
from .starts import Start
from .verdict import Verdict

_USE_THE_FOLDER = (
    "Give the script {dir} for its checkpoints, as in --out {dir}. Or start it there: env -C {dir} python ..."
)
_NO_UPLOADS = (
    "That could change a checkpoint on a server. Turn it off for the rehearsal, and have the script save to {dir}."
)
_WHILE_ANOTHER_WRITES = "Have the script keep that file in {dir}. Or start it there: env -C {dir} python ..."
_AT_YOUR_RISK = (
    f"Python's own writes are still watched. If no shell script and no library in C writes your files outside {{dir}}, "
    f"pass --allow {UNWATCHED}."
)
_NO_TIMERS = "A signal came while the rehearsal held a call. Turn off the script's timers and profilers for it."
_NOTICED = "A file counts if torch or safetensors writes it, or if Python's open() does and --resume names it."
_IF_IT_IS_A_COPY = "If that is a copy, such as a tracker's artifact, turn that off for the rehearsal."
_IN_GIT = "/.git/"
_NO_COMMITS = "Your repository is read-only in a rehearsal. Turn off the script's commits, pulls and stashes for it."
_IF_IT_IS_NONE = "If that is no checkpoint, move it away first, or have the script open it only for reading."


def unknown(reason: str, *advice: str, **fields: Any) -> Verdict:
    return Verdict("unknown", f"Could not tell: {reason}", advice=list(advice), **fields)


def halted(start: Start, which: str) -> Verdict | None:
    """The verdict, if this start has failed or had to be stopped."""
    if (event := start.first("unwatched")) and UNWATCHED not in start.plan.allowed:
        reason = f"{which} was not started, since your files cannot be kept from every writer here: {event['reason']}."
        return unknown(reason, _AT_YOUR_RISK)
    if event := start.first("refused"):
        if event["server"]:
            reason = f"{which} was about to {event['deed']} {event['path']}, and was stopped."
            return unknown(reason, _NO_UPLOADS, _how_to_allow(event["server"]))
        reason = f"{which} was about to {event['deed']} {event['path']}, outside the scratch folder, and was stopped."
        if event["deed"].startswith("replace"):
            return unknown(reason, _WHILE_ANOTHER_WRITES)
        return unknown(reason, _USE_THE_FOLDER, _IF_IT_IS_NONE if os.path.lexists(event["path"]) else _IF_IT_IS_A_COPY)
    if event := start.first("unusable"):
        reason = f"{event['python']} cannot import this package: {event['error']}."
        return unknown(reason, "Install torch-resumable in the script's environment.")
    if start.has_failed:
        how = f"exit status {start.status}" if (start.status or 0) > 0 else f"signal {-(start.status or 0)}"
        output = start.last_output()
        denied = [event["path"] for event in start.events.get("denied", ()) if not event["server"]]
        # Even `git status` asks to write, and then makes do.
        if fatal := [path for path in denied if _IN_GIT not in path or any("git" in line for line in output)]:
            reason = f"{which} was about to open {fatal[0]} for writing, was denied that, and failed with {how}."
            advice = [_NO_COMMITS] if _IN_GIT in fatal[0] else [_USE_THE_FOLDER, _IF_IT_IS_NONE]
            return unknown(reason, *advice, output=output)
        was_interrupted = any("Interrupted system call" in line for line in output)
        return unknown(f"{which} failed, with {how}.", *[_NO_TIMERS] * was_interrupted, output=output)
    return None


def about_files(start: Start) -> list[str]:
    """How the user's files were guarded, where that may matter."""
    notes = []
    denied = start.events.get("denied", ())
    if paths := [event["path"] for event in denied if not event["server"]]:
        notes.append(f"Kept read-only, outside the scratch folder: {abridge(paths, 3)}.")
    if servers := [event["server"] for event in denied if event["server"]]:
        notes.append(f"Kept from connecting to {abridge(servers, 3)}. {_how_to_allow(servers[0])}")
    return notes


def _how_to_allow(server: str) -> str:
    return f"If no checkpoint of yours is at stake there, pass --allow {shlex.quote(server)}."


def was_refused_at_its_end(start: Start) -> bool:
    """As a script is that exports its weights last. It had gone past a second checkpoint by then."""
    went_far = start.stop is not None and any(latest > start.stop for _, latest in start.written.values())
    return went_far and "refused" in start.events


def unusable(first: Start, seconds: float) -> Verdict | None:
    """The verdict, if the first start leaves nothing to compare."""
    if not was_refused_at_its_end(first) and (verdict := halted(first, "the script")):
        return verdict
    if first.stop is not None and first.last_step > first.stop:
        return None
    span = f"within the time limit of {seconds:g} s" if first.timed_out else "before the script ended"
    more_time = ["Raise --time-limit, or give the script less to do."] * first.timed_out
    if "attached" not in first.events:
        advice = "The command must run Python with torch, without -I, -E or -S, and leave PYTHONPATH in place."
        return unknown(f"no process was seen to import torch {span}.", advice, *more_time, output=first.last_output())
    if not first.last_step:
        reason = f"no optimizer of torch.optim took a step {span}, and no checkpoint was written after one."
        return unknown(reason, *more_time, output=first.last_output())
    steps = f"{span}, at step {first.last_step:,}"
    unnoticed = sorted(file.relative_to(first.plan.out).as_posix() for file in files_in(first.plan.out))
    if not first.written and unnoticed:
        reason = f"no checkpoint was written {steps}, unless it is among these in {{dir}}: {abridge(unnoticed, 4)}."
        return unknown(reason, _NOTICED, "Have the script save there early and often.", *more_time)
    if not first.written:
        return unknown(
            f"no checkpoint was written {steps}.", _USE_THE_FOLDER, "Have it save early and often.", *more_time
        )
    latest = max(step for _, step in first.written.values())
    if latest < first.plan.after:
        reason = (
            f"no checkpoint was written from step {first.plan.after:,} on {steps}. The last was at step {latest:,}."
        )
        return unknown(reason, "Lower --after, or have the script save more often.", *more_time)
    saved_in_mid_run = any(first.plan.after <= step < first.last_step for step, _ in first.written.values())
    if saved_in_mid_run and first.plan.needs:
        others = abridge(list(first.written), 4)
        reason = f"no checkpoint was written to {{dir}}/{first.plan.needs[0]} in mid-run, only to {others}."
        return unknown(reason, "Name one of those in --resume. A * in it stands for the newest match.", *more_time)
    reason = f"no checkpoint was written that a step follows {steps}."
    return unknown(reason, "Have the script save more often, or train for longer.", *more_time)
