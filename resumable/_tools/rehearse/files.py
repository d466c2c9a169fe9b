"""What a file outside the scratch folder is, by its name and by how it begins. Imports only the standard library."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

CHECKPOINT_FILE = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|pkl|pickle|bin|npz|msgpack)($|[._-])", re.IGNORECASE)
CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt|global_step)[-_]?\d+", re.IGNORECASE)
# How the files of torch.save, pickle and safetensors begin.
_CHECKPOINT_START = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]|.{4}\0{4}\{", re.DOTALL)
# These formats may hold weights, or only a curve. The rest of the name tells.
_STORE = r"\.(npy|joblib|dill|h5|hdf5|onnx|tar|tgz|gz|bz2|xz|zst)"
_DATABASE = r"\.(db|sqlite3?)(-\w+)?"  # With its journal. A copy of only one of the two would not fit the other.
_STORED_CHECKPOINT = re.compile(
    rf"(checkpoint|ckpt|state|weights|model|best|last|latest)[-_]?\d*({_STORE}|{_DATABASE})+", re.IGNORECASE
)
# Beside a checkpoint, these may give its step or its settings.
_SIDECAR = re.compile(r".*\.(json|ya?ml|toml|ini)|(latest|last|best)\w*\.txt")
# Logs, markers, reports, pictures, sounds and code, whatever else their names say.
_OUTPUT = re.compile(
    r"(\.(log|out|err|lock|flag|prof|html|md|tex|pdf|png|jpe?g|gif|svg|eps|bmp|webp|wav|flac|ogg|mp[34]|avi|webm"
    r"|py|pyc|sh|diff|patch)|(^|[._-])(pid|done|success|heartbeat|stdout|stderr))(\.\d+)?$"
    r"|\.tfevents\.|^projector_config\.pbtxt$",
    re.IGNORECASE,
)
_TABLES = (".txt", ".csv", ".tsv", ".jsonl")
_STATE_WORDS = {"checkpoint", "ckpt", "state", "weights", "resume", "zarr"}
_LOG_WORDS = {"log", "logs", "loss", "losses", "metrics", "history", "results", "lock", "mlflow"}
_DATA_WORDS = {"data", "dataset", "tokens", "features", "labels", "train", "val", "valid", "test", "split", "meta"}
_DATA_FOLDERS = ("data", "dataset", "datasets")
_RECORDS = (".git", "mlruns", "mlflow.db", "wandb")
_CACHE = re.compile(r".*cache.*|\.aim|mlflow\.db-\w+", re.IGNORECASE)  # Or what a tool deletes from as it runs.
_LOCK_BYTES = 100  # A larger lock file lists packages.
_NOTE_BYTES = 256
_SEARCHED_FILES = 20_000


class Harm(enum.Enum):
    """What a deed does to the file at a path."""

    UNLINK = enum.auto()  # It loses that name.
    MOVE = enum.auto()  # It gets another name, under which it may change.
    EMPTY = enum.auto()
    EDIT = enum.auto()  # Any of its bytes may change, now or later.


def is_named_like_checkpoint(path: Path) -> bool:
    in_numbered_folder = any(map(CHECKPOINT_FOLDER.fullmatch, (path.name, path.parent.name)))
    return in_numbered_folder or path.name in ("checkpoint", "ckpt") or _is_checkpoints_name(path.name)


def is_checkpoint(path: Path) -> bool:
    """Or a part of one."""
    if is_named_like_checkpoint(path):
        return True
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _CHECKPOINT_START.match(file.read(9)) is not None
    return False


def holds_checkpoint(path: Path) -> bool:
    return any(map(is_checkpoint, files_in(path)))


def checkpoints_at(path: Path, project: Path, *, is_training: bool) -> Iterator[Path]:
    """Not the archives and data that a script has unpacked. A large folder is searched only in part, and by names."""
    if os.path.isdir(path):
        found = filter(is_named_like_checkpoint, islice(files_in(path), _SEARCHED_FILES))
    else:
        found = filter(is_checkpoint, [path] * (path.suffix != ".zip"))
    return (file for file in found if is_training or not _is_in_data_folder(file, project))


def folders_in(path: Path) -> Iterator[Path]:
    """With the folder itself. None for a file or a link."""
    return (Path(folder) for folder, _, _ in ([] if path.is_symlink() else os.walk(path)))


def files_in(path: Path) -> Iterator[Path]:
    """A folder's, or the file itself."""
    if os.path.isdir(path):
        yield from (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    elif os.path.lexists(path):
        yield path


def may_hold_state(path: Path, project: Path, *, is_training: bool) -> bool:
    """Any file may, in any format, unless it is plainly a log, or a program manages it."""
    if is_checkpoint(path):
        return is_training or not is_plainly_data(path, project)
    if not os.path.isfile(path) or not os.path.getsize(path) or _OUTPUT.search(path.name):
        return False
    words = _words(path)
    if words & _STATE_WORDS:
        return True
    is_log = bool(words & _LOG_WORDS) and not re.fullmatch(f"{_STORE}|{_DATABASE}", path.suffix)
    if is_log or is_managed(path, project, is_training=is_training):
        return False
    if _SIDECAR.fullmatch(path.name):
        return any(_is_checkpoints_name(name) or CHECKPOINT_FOLDER.fullmatch(name) for name in os.listdir(path.parent))
    return path.suffix not in _TABLES


def is_managed(path: Path, project: Path, *, is_training: bool) -> bool:
    """Whether a program keeps it in step with the files around it, so that putting it back alone could do harm."""
    return can_be_made_again(path, project, is_training=is_training) or is_a_record(path, project)


def can_be_made_again(path: Path, project: Path, *, is_training: bool) -> bool:
    """Whether it is a cache, or data that the script prepares before it trains."""
    is_data = _is_in_data_folder(path, project) or (path.suffix == ".npy" and bool(_words(path) & _DATA_WORDS))
    is_cached = any(_CACHE.fullmatch(part.name) for part in _telling_parts(path, project))
    return is_cached or (is_data and not is_training)


def is_plainly_data(path: Path, project: Path) -> bool:
    """By its folder and its whole name, as data/train.bin is, although its format is a checkpoint's."""
    words = _words(Path(path.stem))
    return bool(words) and words <= _DATA_WORDS and _is_in_data_folder(path, project)


def is_a_record(path: Path, project: Path) -> bool:
    """Whether it belongs to a repository, a tracker of experiments, or a program's settings."""
    home = Path(os.path.realpath(os.path.expanduser("~")))
    return any(it.name in _RECORDS or (it.parent == home and it.name[0] == ".") for it in _telling_parts(path, project))


def is_disposable(path: Path) -> bool:
    """Whether it holds nothing of anybody's: a lock, or what Python has compiled."""
    is_compiled = "__pycache__" in path.parts
    return is_compiled or (path.suffix == ".lock" and os.path.lexists(path) and path.lstat().st_size < _LOCK_BYTES)


def harm_of(flags: int) -> Harm | None:
    """Of an open for writing."""
    return Harm.EMPTY if flags & os.O_TRUNC else None if flags & os.O_APPEND else Harm.EDIT


def holds_lines(path: Path) -> bool:
    """By its name, which a rotation may have given a number or a date. Several programs may add to such a file."""
    return Path(re.sub(r"\.[\d_-]+$", "", path.name)).suffix in (".log", ".out", ".err", *_TABLES)


def numbers_in(path: Path) -> list[str]:
    """As written, of a file that is small enough to be a note of a few values."""
    with suppress(OSError):
        if path.stat().st_size <= _NOTE_BYTES:
            return re.findall(r"-?\d[\d.]*(?:e[-+]?\d+)?", path.read_text(encoding="latin-1"))
    return []


def _words(path: Path) -> set[str]:
    return set(re.findall("[a-z]+", path.name.lower()))


def _is_checkpoints_name(name: str) -> bool:
    return bool(CHECKPOINT_FILE.search(name) or _STORED_CHECKPOINT.fullmatch(name))


def _telling_parts(path: Path, project: Path) -> Iterator[Path]:
    """It and the folders above it. One that also holds the project says nothing about it."""
    return (part for part in (path, *path.parents) if not project.is_relative_to(part))


def _is_in_data_folder(path: Path, project: Path) -> bool:
    """Outside the project, `data` is as often the name of a whole disk."""
    linked = [Path(os.path.realpath(project / name)) for name in _DATA_FOLDERS]
    return any(
        folder in linked or (folder.name in _DATA_FOLDERS and (folder.name != "data" or folder.is_relative_to(project)))
        for folder in _telling_parts(path.parent, project)
    )
