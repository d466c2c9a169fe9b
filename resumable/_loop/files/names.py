"""Whether a script spells a file's name. That tells its own files from those of other runs in the same folder."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import groupby, product
from pathlib import PurePath
from types import CodeType

from ..._code.flow import flow_of

Texts = Callable[[], Collection[str]]  # Gives the `spellings` of a script.
TEXT_LOG = re.compile(r"\.(csv|tsv|txt|log|jsonl)$")
WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors|pth\.tar)$")
_LONGEST = 4096
_SUFFIX = re.compile(r"\.[a-z]\w{1,10}$")
_FIELD = re.compile(r"%[\d.]*[a-z]|\{[^{}]*\}")
_OF_A_NUMBER = re.compile(r"(?:%|\{\w*:)?(\d{0,2}(?:\.\d)?[defg])\}?")


def is_named_like_a_log(path: str) -> bool:
    return TEXT_LOG.search(re.sub(r"\.(gz|bz2|xz)$", "", path)) is not None


def spellings(codes: Collection[CodeType], values: Iterable[tuple[str, object]]) -> set[str]:
    """The pieces that a name may have. `values` are those of variables, attributes and keys, each with its own name.

    Another run's seed may equal any number here, so a number counts only if a line with a file's suffix names it.
    """
    constants = {it for code in codes for it in code.co_consts if type(it) is str and len(it) < _LONGEST}
    fields = (field for text in constants for field in (text, *_FIELD.findall(text)))
    formats = {"", *(found[1] for field in fields if (found := _OF_A_NUMBER.fullmatch(field)))}
    texts, numbers = {it for text in constants for it in (text, *_FIELD.split(text))}, []
    named = {name for code in codes for name in _named_beside_a_suffix(code)}
    for name, value in values:
        if name in named and type(value) in (int, float, bool, str):
            numbers.append(value)
        if (type(value) is str and len(value) < _LONGEST) or issubclass(type(value), PurePath):
            texts.add(str(value))
    pieces = {it for text in texts for it in _with_its_tails(text) if not it.isdigit()}
    for number, manner in product(numbers, formats):
        with suppress(ValueError, OverflowError):
            pieces.add(format(number, manner))
    return pieces - {""}


def _with_its_tails(path: str) -> Iterator[str]:
    """As `./out/` and `~/out` stand for `out`."""
    segments = os.path.normpath(path).split(os.sep)
    yield path
    yield from (os.sep.join(segments[start:]) for start in range(min(len(segments), 3)))


def _named_beside_a_suffix(code: CodeType) -> Iterator[str]:
    has_any = any(type(it) is str and _SUFFIX.search(it) for it in code.co_consts)
    for _, line in groupby(flow_of(code).instructions if has_any else (), lambda it: it.line):
        words = [word for it in line for word in (*it.mentions, it.constant) if type(word) is str]
        yield from words if any(map(_SUFFIX.search, words)) else ()


def is_spelled_by(path: str, texts: Iterable[str]) -> bool:
    """Whether some of these, joined, give the path or the way to it."""
    ways = path, os.path.relpath(path)
    pieces = {os.sep, *(text for text in texts if any(text in way for way in ways))}
    for way in ways:
        ends = {0}
        for at in (at for at in range(len(way)) if at in ends):
            ends.update(at + len(piece) for piece in pieces if way.startswith(piece, at))
        if len(way) in ends:
            return True
    return False
