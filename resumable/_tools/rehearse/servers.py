"""The rule for servers: a script may read from them and send them messages, but not replace or delete what they hold.

A request tells which it does by its head, and a program by its command line. Imports only the standard library.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import parse_qs, unquote

from . import files

_READING = ("GET", "HEAD", "OPTIONS", "PROPFIND", "CONNECT")
# These take a PUT: a cloud machine's token, without which it cannot download, and Prometheus's gateway for metrics.
_HARMLESS = re.compile(r"/latest/api/token$|^/metrics/job/")
_CARRIES_FILES = re.compile(r"multipart/|octet-stream|x-ndjson")  # The last is how the Hub takes a commit.
_ACTIONS = {"upload", "uploads", "preupload", "delete", "compose", "copyTo", "moveTo", "rewriteTo"}
_MESSAGE_BYTES = 1 << 16  # A longer body that is not JSON is taken for a file.

_UPLOAD_OPTIONS = {
    "curl": re.compile(r"-[fiksvLS#]*[TF].*|--(upload-file|form)|(-d)?@.+|(-\w*X)?(PUT|PATCH|DELETE)"),
    "wget": re.compile(r"--(post|body)-file.*|(--method=)?(PUT|PATCH|DELETE)"),
}
_COPIERS = ("aws", "gcloud", "gsutil", "rclone", "rsync", "s3cmd", "s5cmd", "scp")
_REMOTE_PATH = re.compile(r"(?!https?:)[\w@.-]+:")
_LOOKING = {"cat", "du", "get", "ls", "lsd", "lsf", "lsjson", "lsl", "size", "stat"}
_COPYING = re.compile(r"((s3 |storage )?(copy|cp|rsync|sync))?")
_MOVING = {"move", "moveto", "mv", "--remove-source-files"}
# What these have a server do is out of sight.
_REMOTE_SHELLS, _CONTAINERS = ("sbatch", "srun", "ssh"), ("docker", "kubectl")
_STARTING = {"apply", "cp", "create", "exec", "run", "start", "up"}
_BEFORE_THE_PROGRAM = re.compile(r"\w+=.*|-.*|[\d.]+[smh]?|(.*/)?(env|exec|nice|nohup|setsid|sudo|time|timeout|xargs)")
_SHELL = re.compile(r"(ba|da|z)?sh")


def is_changing_request(method: str, target: str, headers: Mapping[str, str]) -> bool:
    """The headers' names are in lower case. POST serves for queries and metrics as well as for uploads."""
    path, _, query = target.partition("?")
    name = Path(unquote(path))
    if method in _READING or _HARMLESS.search(path) or files.is_named_like_log(name):
        return False
    if method != "POST" or files.is_named_like_checkpoint(name):
        return True
    kind, length = headers.get("content-type", "").lower(), headers.get("content-length", "")
    is_long = int(length) > _MESSAGE_BYTES if length.isdecimal() else "transfer-encoding" in headers
    names_action = not _ACTIONS.isdisjoint([*name.parts, *parse_qs(query, keep_blank_values=True)])
    return names_action or bool(_CARRIES_FILES.search(kind)) or (is_long and "json" not in kind)


def shown_address(host: str, target: str) -> str:
    """A path or a query may hold a key, so only a checkpoint's name is shown of them."""
    name = Path(unquote(target.partition("?")[0])).name
    return f"{host} for {name}" if files.is_named_like_checkpoint(Path(name)) else host


def is_changing_command(words: Sequence[str]) -> bool | None:
    """None if its words do not tell."""
    program, arguments = os.path.basename(words[0]), words[1:]
    if program in _UPLOAD_OPTIONS:
        return any(map(_UPLOAD_OPTIONS[program].fullmatch, arguments)) and not any(map(_HARMLESS.search, arguments))
    if program in _COPIERS and (remote := [i for i, word in enumerate(words) if _REMOTE_PATH.match(word)]):
        is_download = _is_a_source(words, remote[-1]) and _MOVING.isdisjoint(arguments)
        return not is_download and _LOOKING.isdisjoint(arguments)
    if program == "git":
        return "push" in arguments and arguments[0] != "stash"
    if program in _REMOTE_SHELLS and list(arguments) not in (["--version"], ["-V"], ["--help"]):
        return True
    if program in _CONTAINERS and not _STARTING.isdisjoint(arguments):
        return True
    return False if program == "wandb-core" else None  # It sends metrics, and only if the user has turned it on.


def _is_a_source(words: Sequence[str], place: int) -> bool:
    """A word after an option may be that option's value, so it counts only if no operand came before this one."""
    is_first = _COPYING.fullmatch(" ".join(_operands(words[1:place]))) is not None
    return bool(_operands(words[place + 1 : None if is_first else place + 2]))


def _operands(words: Sequence[str]) -> list[str]:
    return [word for word in words if word == "-" or not word.startswith("-")]


def commands_in(words: Sequence[str]) -> Iterator[list[str]]:
    """The command itself without the likes of `env`, or those in the line that it gives to a shell."""
    rest = list(words)
    while rest and _BEFORE_THE_PROGRAM.fullmatch(rest[0]):
        del rest[0]
    if len(rest) > 2 and _SHELL.fullmatch(os.path.basename(rest[0])) and re.fullmatch(r"-\w*c", rest[1]):
        for command in _split(rest[2]):
            yield from commands_in(command)
    elif rest:
        yield rest


def _split(line: str) -> list[list[str]]:
    """At each operator, so that the file of a redirection stands alone."""
    lexer = shlex.shlex(re.sub(r"\s\d>", " >", line.replace("\\\n", "")), posix=True, punctuation_chars="();<>|&`\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word.strip(lexer.punctuation_chars) and word not in ("if", "then", "else", "do"):
                commands[-1].append(word)
            else:
                commands.append([])
    except ValueError:  # A quote is left open, as in a comment.
        return [line.split()]
    return commands
