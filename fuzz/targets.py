"""For each parser: how an input becomes a checkpoint, and the inputs to start from.

Checksums are computed after mutation, or almost no input would get past them.
"""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import math
import pickle
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from xxhash import xxh3_64_digest

from resumable import CheckpointError, ResumableState, UnsupportedError
from resumable._foreign.natural import natural
from resumable._format import native
from resumable._format.lazy import realize
from resumable._format.snapshot import SavedValue, Snapshot
from resumable._format.tensorfile import TABLE
from resumable._format.tensors import CHUNK
from resumable._opening import open_snapshot
from resumable._storage import locate
from resumable._tools.cli.diff import differences
from resumable._tools.cli.inspect import render, summarize
from tests.foreign import samples
from tests.graph import graphs

SEPARATOR = b"\n--file--\n"  # Between the files of an input that stands for several.


class Target(NamedTuple):
    build: Callable[[bytes, Path], Any]  # From an input and a scratch folder to a path or a file object.
    seeds: Callable[[], list[bytes]]
    loads: Callable[[], ResumableState] | None = None  # Builds the state to load into.

    def run(self, data: bytes, scratch: Path) -> bool:
        path = self.build(data, scratch)
        return check_load(path, self.loads()) if self.loads else check(path)


def check(path: Any) -> bool:
    """Whether the checkpoint could be read and described. Anything raised is a finding."""
    try:
        with open_snapshot(locate(path)) as snapshot:
            realize(natural(snapshot))
            snapshot.verify()
            summary = summarize(snapshot)
            json.dumps(summary), render(summary)
            differences(snapshot, snapshot, everything=False)
            if snapshot.foreign and snapshot.format != "resumable":
                try:
                    native.encode(snapshot)
                except UnsupportedError as error:
                    raise AssertionError("a reader gave a value that cannot be saved again") from error
    except CheckpointError:
        return False
    return True


def _state() -> ResumableState:
    return ResumableState(**samples.trained_objects(), metrics={"loss": [], "acc": torch.zeros(2)}, best=0.5)


def check_load(path: Any, state: ResumableState) -> bool:
    """Whether the checkpoint could be loaded into live objects, which puts the planner behind the parser."""
    try:
        state.load(path, strict=False)
    except CheckpointError:
        return False
    return True


def _whole(data: bytes, scratch: Path) -> Any:
    return io.BytesIO(data)


def _split(data: bytes, names: list[str]) -> dict[str, bytes]:
    return dict(zip(names, data.split(SEPARATOR), strict=False))


def _folder(names: list[str], fixed: Path | None = None) -> Callable[[bytes, Path], Path]:
    def build(data: bytes, scratch: Path) -> Path:
        if fixed is not None and not any(scratch.iterdir()):
            shutil.copytree(fixed, scratch, dirs_exist_ok=True)
        files = _split(data, names)
        for name in names:
            (scratch / name).unlink(missing_ok=True)
            if name in files:
                (scratch / name).write_bytes(files[name])
        return scratch

    return build


def _joined(folder: Path, names: list[str]) -> bytes:
    return SEPARATOR.join((folder / name).read_bytes() for name in names if (folder / name).exists())


def _values() -> list[Any]:
    groups = [samples.plain_values(), samples.numpy_values(), samples.dense_tensors(), samples.special_tensors()]
    return [{key: value} for group in groups for key, value in group.items()]


def _pickle_seeds() -> list[bytes]:
    values = [*_values(), samples.trained_objects()]
    return [pickle.dumps(value, protocol) for value in values for protocol in (2, 5)] + [pickle.dumps(values[0], 0)]


def _stream_seeds() -> list[bytes]:
    written = [samples.saved(v, _use_new_zipfile_serialization=False) for v in [*_values(), samples.trained_objects()]]
    return written + [samples.checkpoint(case).read_bytes() for case in ("python27", "ssd")]


_ZIP = ["a/data.pkl", "a/byteorder", *(f"a/data/{index}" for index in range(40))]
_TAR = ["sys_info", "pickle", "tensors", "storages"]


def _archive(data: bytes, scratch: Path) -> Any:
    """The first byte chooses between the members of a zip, those of a tar, and a container's own bytes."""
    pack = {b"z": lambda: samples.zipped(_split(data[1:], _ZIP)), b"t": lambda: samples.tarred(_split(data[1:], _TAR))}
    return io.BytesIO(pack.get(data[:1], lambda: data[1:])())


def _zip_input(value: Any) -> bytes:
    files = {"a/" + name.partition("/")[2]: data for name, data in samples.members(samples.saved(value)).items()}
    return b"z" + SEPARATOR.join(files[name] for name in _ZIP if name in files)


def _zip_seeds() -> list[bytes]:
    return list(map(_zip_input, [*_values(), samples.trained_objects(), torch.ones(2).to(torch.float8_e5m2)]))


def _checkpoint_seeds() -> list[bytes]:
    objects = samples.trained_objects()
    model, optimizer, scheduler = (item.state_dict() for item in objects.values())
    rest = {"epoch": 1, "global_step": 2, "loss": [0.5], "metrics": {"acc": torch.ones(3)}, "best": 0.1}
    nested = {"state_dict": model, "optimizer_states": [optimizer], "lr_schedulers": [scheduler], **rest}
    return list(map(_zip_input, [objects, nested, [model, optimizer]]))


def _container_seeds() -> list[bytes]:
    small, old = samples.saved({"a": torch.ones(2)}), samples.torch_0_1_members()
    whole = [small, samples.zipped(samples.members(small), zipfile.ZIP_DEFLATED), samples.tarred(old)[:5120]]
    whole += [module.compress(small) for module in (gzip, bz2, lzma)]
    return [b"-" + data for data in whole] + [b"t" + SEPARATOR.join(old[name] for name in _TAR)]


def _with_length(data: bytes, scratch: Path) -> Any:
    header, found, body = data.partition(SEPARATOR)
    return io.BytesIO(len(header).to_bytes(8, "little") + header + body if found else data)


def _apart(file: bytes) -> tuple[bytes, bytes]:
    end = 8 + int.from_bytes(file[:8], "little")
    return file[8:end], file[end:]


def _safetensors_seeds() -> list[bytes]:
    tensors = {"a.w": torch.ones(2, 2), "b": torch.ones(0), "c": torch.tensor(True), "d": torch.ones(1).bfloat16()}
    file = safetensors.torch.save(tensors, {"tied.w": "a.w"})
    return [file, SEPARATOR.join(_apart(file))]


def _native(data: bytes, scratch: Path) -> Any:
    """An input is a manifest, a header and the tensors' bytes. The table of checksums is made to fit."""
    parts = data.split(SEPARATOR, 2)
    if len(parts) == 3:
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
            fields, body = json.loads(parts[1]), parts[2]
            fields["__metadata__"]["manifest"] = parts[0].decode()
            spans = [field["data_offsets"] for key, field in fields.items() if key != "__metadata__"]
            hashes = [xxh3_64_digest(body[start:end]) for start, end in spans if math.ceil((end - start) / CHUNK) == 1]
            offsets = [len(body), len(body) + 8 * (len(hashes) + 2)]
            fields[TABLE] = {"dtype": "U8", "shape": [len(hashes) + 2, 8], "data_offsets": offsets}
            text = json.dumps(fields, separators=(",", ":")).encode()
            header = len(text).to_bytes(8, "little") + text
            table = b"".join([xxh3_64_digest(header), *hashes])
            data = header + body + table + xxh3_64_digest(table)
    return io.BytesIO(data)


def _native_seeds() -> list[bytes]:
    seeds = []
    for value in [*_values(), {"packed": [0.5] * 64, "long": bytes(1024)}]:
        file = io.BytesIO()
        native.encode(Snapshot({"x": SavedValue(value)})).write(locate(file), durable=False)
        seeds.append(_native_input(file.getvalue()))
    return [*seeds, _saved_state(), _native_input(_saved_state())]


def _graphs() -> ResumableState:
    return ResumableState(first=graphs.build(0), second=graphs.build(3))


def _changes_seeds() -> list[bytes]:
    seeds = []
    for seed in range(20):
        state, file = _graphs(), io.BytesIO()
        graphs.change(state.first, seed)
        graphs.change(state.second, seed)
        state.save(file)
        seeds.append(_native_input(file.getvalue()))
    return seeds


def _saved_state() -> bytes:
    file = io.BytesIO()
    _state().save(file)
    return file.getvalue()


def _native_input(file: bytes) -> bytes:
    header, body = _apart(file)
    fields = json.loads(header)
    manifest, end = fields["__metadata__"].pop("manifest"), fields.pop(TABLE)["data_offsets"][0]
    return SEPARATOR.join([manifest.encode(), json.dumps(fields, separators=(",", ":")).encode(), body[:end]])


_TRAINER = ["model.safetensors.index.json", "part", "trainer_state.json", "config.json", "rng_state.pth"]


def _trainer_seeds() -> list[bytes]:
    index = json.dumps({"metadata": {}, "weight_map": {"fc.w": "part"}}).encode()
    progress = json.dumps({"epoch": 1.5, "global_step": 6, "log_history": [{"loss": 0.5, "step": 1}]}).encode()
    rng = pickle.dumps({"python": (3, (1, 2), None), "cpu": 1, "cuda": [1, 2]}, 2)
    parts = [safetensors.torch.save({"fc.w": torch.ones(1)}), pickle.dumps({"fc.w": 1}, 2)]
    return [SEPARATOR.join([index, part, progress, b'{"transformers_version":"5"}', rng]) for part in parts]


_PADDLE = ["m.pdparams", "m.pdopt", "m.pdstates"]


def _paddle_seeds() -> list[bytes]:
    stems = {"paddle_plsc": "latest", "paddle_adam": "model", "paddle_momentum": "model"}
    return [_joined(samples.CORPUS / case, [stem + name[1:] for name in _PADDLE]) for case, stem in stems.items()]


_ZERO = samples.CORPUS.parent / "deepspeed"
_AGENT = samples.members((samples.CORPUS.parent / "stable_baselines3" / "ppo.zip").read_bytes())


def _zero(data: bytes, scratch: Path) -> Path:
    """The first byte chooses a stage, and the second the file whose pickle the rest replaces."""
    files = sorted(_ZERO.glob(f"stage{2 + sum(data[:1]) % 2}/*/*.pt"))
    folder = Path(shutil.copytree(files[0].parent, scratch / files[0].parents[1].name, dirs_exist_ok=True))
    file = files[sum(data[1:2]) % len(files)]
    members = samples.members(file.read_bytes())
    (folder / file.name).write_bytes(samples.zipped(members | {_program_name(members): data[2:]}))
    return folder


def _program_name(members: dict[str, bytes]) -> str:
    return next(name for name in members if name.endswith("data.pkl"))


def _zero_seeds() -> list[bytes]:
    files = ((stage, *item) for stage in (0, 1) for item in enumerate(sorted(_ZERO.glob(f"stage{2 + stage}/*/*.pt"))))
    zips = ((bytes([stage, index]), samples.members(file.read_bytes())) for stage, index, file in files)
    return [choice + members[_program_name(members)] for choice, members in zips]


def _agent(data: bytes, scratch: Path) -> Any:
    return io.BytesIO(samples.zipped(_AGENT | {"data": data}))


_SHARDED = samples.CORPUS / "dcp_two_ranks"

TARGETS = {
    "pickle": Target(_whole, _pickle_seeds),
    "pre-zip": Target(_whole, _stream_seeds),
    "zip": Target(_archive, _zip_seeds),
    "containers": Target(_archive, _container_seeds),
    "safetensors": Target(_with_length, _safetensors_seeds),
    "trainer": Target(_folder(_TRAINER), _trainer_seeds),
    "dcp": Target(_folder([".metadata"], _SHARDED), lambda: [_joined(_SHARDED, [".metadata"])]),
    "deepspeed": Target(_zero, _zero_seeds),
    "stable-baselines3": Target(_agent, lambda: [_AGENT["data"]]),
    "paddle": Target(_folder(_PADDLE), _paddle_seeds),
    "native": Target(_native, _native_seeds),
    "load": Target(_archive, _checkpoint_seeds, loads=_state),
    "changes": Target(_native, _changes_seeds, loads=_graphs),
}
