"""The arguments and the output of `resumable rehearse`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from ..rehearse.rehearsal import TIME_LIMIT, WrongCall, rehearse
from ..weights.choosing import UsageError
from .text import say


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "rehearse",
        help="kill and resume a training script, and name what it loses",
        usage="%(prog)s [options] -- COMMAND...",
        description="Run a script past a checkpoint, resume it from there, and compare the two at every optimizer "
        "step. {dir} in the command stands for a scratch folder.",
        epilog='Example: resumable rehearse --resume "--resume {dir}/last.pt" -- python train.py --out {dir}. '
        "Exits 0 if the resume is exact, 1 if it differs, and 2 if it could not tell.",
        allow_abbrev=False,
    )
    parser.set_defaults(command=_run)
    parser.add_argument("--resume", default="", metavar="WORDS", help="what to add to the command to make it resume")
    parser.add_argument("--after", type=int, metavar="N", help="take the first checkpoint from step N on")
    parser.add_argument(
        "--steps", type=int, metavar="N", help="how many to compare; default: past another checkpoint and epoch"
    )
    parser.add_argument(
        "--time-limit", type=float, default=TIME_LIMIT, metavar="SECONDS", help="for each start; default: %(default)g"
    )
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="SERVER",
        help="a host or program that the script may send to; or `unwatched`, to run on a system without seccomp",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="as in: python train.py --out {dir}")


def joined(argv: Sequence[str]) -> list[str]:
    """With `--resume WORDS` as one argument, since argparse would take words such as `--resume` for an option."""
    words = list(argv)
    own = words[: words.index("--")] if "--" in words else []
    if own[:1] == ["rehearse"] and "--resume" in own[:-1]:
        at = own.index("--resume")
        words[at : at + 2] = [f"--resume={own[at + 1]}"]
    return words


def _run(arguments: argparse.Namespace) -> int:
    command = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    options = {name: getattr(arguments, name) for name in ("resume", "after", "steps", "allow", "time_limit")}
    try:
        verdict = rehearse(command, **options, progress=sys.stderr)
    except WrongCall as error:
        raise UsageError(str(error)) from None
    if arguments.json:
        print(json.dumps(verdict.as_json(), indent=2))
    else:
        say(*verdict.lines())
    return verdict.status
