"""The command line. Exit 0 when all is well, 1 for a bad file or a difference, 2 for a wrong call or an absent file."""

from __future__ import annotations

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..._errors import CheckpointError, ResumeWarning
from ..._version import __version__
from ..weights.choosing import UsageError
from . import commands, rehearse
from .text import say


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser().parse_args(rehearse.joined(sys.argv[1:] if argv is None else argv))
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ResumeWarning)
            warnings.showwarning = lambda message, *_, **__: say(*f"resumable: {message}".split("\n"), file=sys.stderr)
            status = arguments.command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `resumable inspect x | head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except (CheckpointError, OSError) as error:
        say(f"resumable: {_message(error)}", file=sys.stderr)
        return 2 if isinstance(error, (UsageError, OSError)) else 1
    return status


def _message(error: Exception) -> str:
    if isinstance(error, FileNotFoundError) and not str(error.strerror).startswith("Cannot save"):
        return f"{error.filename or error} does not exist. Check the path."
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    return str(error)


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("expected KEY=VALUE, as in anon=true")
    try:
        return key, json.loads({"True": "true", "False": "false"}.get(value, value))
    except ValueError:
        return key, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="resumable",
        description="Rehearse a script's resume, and inspect, check, compare, convert and average checkpoints.",
        epilog="Exits 0 when all is well, 1 for a bad file or a difference, 2 for a wrong call or an absent file.",
    )
    parser.add_argument("--version", action="version", version=f"resumable {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, purpose: str, **paths: str) -> argparse.ArgumentParser:
        sub = subparsers.add_parser(function.__name__, help=purpose, description=f"{purpose.capitalize()}.")
        sub.set_defaults(command=function)
        for name, shown in paths.items():
            sub.add_argument(name, metavar=shown, help="a path or an fsspec URL")
        sub.add_argument(
            "-s",
            "--storage-option",
            action="append",
            default=[],
            type=_option,
            metavar="KEY=VALUE",
            help="an fsspec option for URLs, such as anon=true; may be repeated",
        )
        return sub

    rehearse.add_to(subparsers)
    sub = command(commands.inspect, "show entries, sizes, progress and histories", path="PATH")
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub.add_argument("--all", action="store_true", help="list every tensor, group and value, and use whole arrays")
    command(commands.verify, "check every byte that has a checksum", path="PATH")
    sub = command(commands.diff, "name what differs between two checkpoints, and by how much", a="A", b="B")
    sub.add_argument("--all", action="store_true", help="list every difference, not only the first of each entry")
    sub = command(commands.convert, "write a checkpoint in another format", source="SRC", target="DST")
    sub.add_argument(
        "--to",
        choices=("native", "torch", "weights"),
        default="native",
        help="this library's file (the default), a torch.save file, or the weights alone",
    )
    sub.add_argument("--entry", metavar="NAME", help="with --to weights: the one module to write")
    sub = command(commands.average, "write the mean of several checkpoints' weights")
    sub.add_argument("paths", nargs="+", metavar="PATH", help="the sources and then, without -o, a new file to write")
    sub.add_argument("-o", "--output", metavar="DST", help="the file to write or replace")
    sub.add_argument("--entry", metavar="NAME", help="the one module to write")
    sub = command(commands.plot, "draw the histories", path="PATH")
    sub.add_argument("-o", "--output", required=True, metavar="FILE", help="a .png, .svg or .pdf file")
    sub.add_argument("--all", action="store_true", help="draw arrays past the saved epoch too")
    return parser
