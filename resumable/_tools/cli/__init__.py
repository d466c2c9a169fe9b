"""The command line. Exit 0 when all is well, 1 for a bad file or a difference, 2 for a wrong call or an absent file."""

from __future__ import annotations

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..._errors import CheckpointError, ResumeWarning
from ..._format.catalog import is_run_folder
from ..._format.snapshot import Snapshot
from ..._opening import open_snapshot
from ..._run import checkpoints
from ..._storage import Location, locate
from ..._version import __version__
from ..weights.averaging import write_average
from ..weights.choosing import UsageError, require_apart
from . import rehearse
from .convert import convert, written
from .diff import differences
from .inspect import render, summarize
from .plot import plot
from .text import count, jsonable, say
from .verify import verify, verify_run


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


def _locate(arguments: argparse.Namespace, path: str) -> Location:
    try:
        return locate(path, dict(arguments.storage_option))
    except (ValueError, TypeError, CheckpointError) as error:
        raise UsageError(str(error)) from None


def _open(arguments: argparse.Namespace, path: str) -> Snapshot:
    return open_snapshot(_locate(arguments, path))


def _inspect(arguments: argparse.Namespace) -> int:
    location = _locate(arguments, arguments.path)
    listed = (
        checkpoints(arguments.path, storage_options=dict(arguments.storage_option)) if is_run_folder(location) else None
    )
    if listed is not None and not arguments.json:
        say(*str(listed).splitlines(), "")
    with open_snapshot(location, verify=False) as snapshot:
        summary = summarize(snapshot, everything=arguments.all)
    if not arguments.json:
        say(*render(summary, everything=arguments.all))
        return 0
    if listed is not None:
        summary["checkpoints"] = [
            {**asdict(c), "metrics": {k: jsonable(v) for k, v in c.metrics.items()}} for c in listed
        ]
    print(json.dumps(summary, indent=2))
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    location = _locate(arguments, arguments.path)
    if is_run_folder(location):
        return 0 if verify_run(location) else 1
    say(verify(location))
    return 0


def _diff(arguments: argparse.Namespace) -> int:
    with _open(arguments, arguments.a) as a, _open(arguments, arguments.b) as b:
        lines, total = differences(a, b, everything=arguments.all)
    if not total:
        say(f"{a.name} and {b.name} hold the same state.")
        return 0
    say(f"A is {a.name}, B is {b.name}", *lines, count(total, "difference"))
    return 1


def _convert(arguments: argparse.Namespace) -> int:
    source, target = (_locate(arguments, path) for path in (arguments.source, arguments.target))
    if arguments.entry and arguments.to != "weights":
        raise UsageError("--entry chooses the module for --to weights. Add that, or leave it out.")
    with open_snapshot(source) as snapshot:
        require_apart(source, snapshot, target)
        say(*convert(snapshot, target, arguments.to, arguments.entry))
    return 0


def _average(arguments: argparse.Namespace) -> int:
    sources = [_locate(arguments, path) for path in arguments.paths]
    target = sources.pop() if arguments.output is None else _locate(arguments, arguments.output)
    if arguments.output is None and target.exists():  # As in `resumable average runs/a/ckpt-*`.
        raise UsageError(f"{target} exists, and may be meant as a source. Name the result with -o.")
    weights = write_average(sources, target, arguments.entry)
    say(written(weights, target), f"They are the mean of {count(len(sources), 'checkpoint')}.", *weights.remarks)
    return 0


def _plot(arguments: argparse.Namespace) -> int:
    source, target = _locate(arguments, arguments.path), _locate(arguments, arguments.output)
    with open_snapshot(source, verify=False) as snapshot:
        require_apart(source, snapshot, target)
        say(plot(snapshot, target, everything=arguments.all))
    return 0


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
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, purpose: str, **paths: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(function.__name__[1:], help=purpose, description=f"{purpose.capitalize()}.")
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

    rehearse.add_to(commands)
    sub = command(_inspect, "show entries, sizes, progress and histories", path="PATH")
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub.add_argument("--all", action="store_true", help="list every tensor, group and value, and use whole arrays")
    command(_verify, "check every byte that has a checksum", path="PATH")
    sub = command(_diff, "name what differs between two checkpoints, and by how much", a="A", b="B")
    sub.add_argument("--all", action="store_true", help="list every difference, not only the first of each entry")
    sub = command(_convert, "write a checkpoint in another format", source="SRC", target="DST")
    sub.add_argument(
        "--to",
        choices=("native", "torch", "weights"),
        default="native",
        help="this library's file (the default), a torch.save file, or the weights alone",
    )
    sub.add_argument("--entry", metavar="NAME", help="with --to weights: the one module to write")
    sub = command(_average, "write the mean of several checkpoints' weights")
    sub.add_argument("paths", nargs="+", metavar="PATH", help="the sources and then, without -o, a new file to write")
    sub.add_argument("-o", "--output", metavar="DST", help="the file to write or replace")
    sub.add_argument("--entry", metavar="NAME", help="the one module to write")
    sub = command(_plot, "draw the histories", path="PATH")
    sub.add_argument("-o", "--output", required=True, metavar="FILE", help="a .png, .svg or .pdf file")
    sub.add_argument("--all", action="store_true", help="draw arrays past the saved epoch too")
    return parser
