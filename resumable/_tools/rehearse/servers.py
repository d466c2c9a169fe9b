"""The rule for servers: a script may download, and talk to its own processes. For anything else the user must allow it.

A request shows a download by its head, and a program by its command line. Imports only the standard library.

Another program's Unix socket refuses, unless it is the system's.
"""

from __future__ import annotations

import os
import re
import shlex
import socket
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from . import files

UNWATCHED = "unwatched"  # Among what the user allows: to run the script where its system calls cannot be held.
_READING = ("GET", "HEAD", "OPTIONS", "PROPFIND", "CONNECT")
# A download may have to ask for a token first, or ask the Hub about some paths.
_BEFORE_A_DOWNLOAD = re.compile(r"^/(latest/api/)?token$|/oauth2/(v[\d.]+/)?token$|^/api/.+/paths-info/")

# Those that send, name a method that does not read, or take more options from a file.
_NO_READING = r"(?![ =]?(?i:GET|HEAD)\b)"
_UPLOAD_OPTIONS = {
    "curl": re.compile(
        rf" -[#\d:aBfgGiIjJklLnNOpqRsSvZ]*([dFKQT]|X{_NO_READING})"
        rf"| --(config|data|form|json|quote|upload-file|request{_NO_READING})"
    ),
    "wget": re.compile(rf" --(config|(post|body)-(file|data)|method{_NO_READING})"),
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


def is_download(method: str, target: str) -> bool:
    return method in _READING or (method != "DELETE" and bool(_BEFORE_A_DOWNLOAD.search(target.partition("?")[0])))


def is_allowed(name: str, allowed: Sequence[str]) -> bool:
    """Of a program, a Unix socket, or a host with or without its port. `allowed` has globs, and may leave ports out."""
    names = name, host_and_port(name)[0]
    return any(fnmatchcase(each, glob.replace("[", "[[]")) for glob in allowed for each in names)


def with_addresses(allowed: Sequence[str]) -> list[str]:
    """Also under the numbers of their hosts, which are all that a system call shows."""
    found = list(allowed)
    for host, port in (host_and_port(name) for name in allowed if name != UNWATCHED):
        with suppress(OSError, UnicodeError):
            found += (joined(str(info[4][0]), port or "*") for info in socket.getaddrinfo(host, None))
    return found


def host_and_port(name: str) -> tuple[str, str]:
    """An IPv6 address has a port only after brackets."""
    found = re.fullmatch(r"(\[.+\]|[^:]+)(?::(\d+))?", name)
    return (found[1].strip("[]"), found[2] or "") if found else (name, "")


def joined(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def shown_address(host: str, target: str) -> str:
    """A path or a query may hold a key, so only a checkpoint's name is shown of them."""
    name = Path(unquote(target.partition("?")[0])).name
    return f"{host} for {name}" if files.is_named_like_checkpoint(Path(name)) else host


def refused_programs(commands: Iterable[Sequence[str]], allowed: Sequence[str]) -> list[str]:
    programs = (os.path.basename(words[0]) for words in commands if is_changing_command(words))
    return [program for program in programs if not is_allowed(program, allowed)]


def is_changing_command(words: Sequence[str]) -> bool | None:
    """None if its words do not tell."""
    program, arguments = os.path.basename(words[0]), words[1:]
    if program in _UPLOAD_OPTIONS:
        return _UPLOAD_OPTIONS[program].search(" ".join(words)) is not None
    if program in _COPIERS and (remote := [i for i, word in enumerate(words) if _REMOTE_PATH.match(word)]):
        only_fetches = _is_a_source(words, remote[-1]) and _MOVING.isdisjoint(arguments)
        return not only_fetches and _LOOKING.isdisjoint(arguments)
    if program == "git":
        return "push" in arguments and arguments[0] != "stash"
    if program in _REMOTE_SHELLS and list(arguments) not in (["--version"], ["-V"], ["--help"]):
        return True
    return True if program in _CONTAINERS and not _STARTING.isdisjoint(arguments) else None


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


def without_a_warden(command: Sequence[str], allowed: Sequence[str]) -> list[str]:
    """Nothing, unless the user allows it. Then Python starts a shell, so that its guard sees the files in the line."""
    if UNWATCHED not in allowed:
        return [sys.executable, "-I", "-c", ""]
    is_a_line = os.name == "posix" and any(_SHELL.fullmatch(os.path.basename(word)) for word in command)
    return [sys.executable, "-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"] * is_a_line + list(command)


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
