"""Folders from `save_pretrained`, the Trainer and accelerate, and weights that an index spreads over files."""

from __future__ import annotations

import re
from contextlib import ExitStack, suppress
from typing import Any

import torch

from ..._errors import CorruptError
from ..._format.damage import damaged
from ..._format.snapshot import SavedRandom
from ..._format.tensorfile import is_tensor_file
from ..._report import abridge
from ..._storage import Location
from ..found import Found
from ..recognize import generator_states
from . import distributed
from .files import open_part, read_json, read_source

# In order of preference, where a folder has the same weights in several forms.
_WEIGHTS = [
    re.compile(rf"{stem}(?P<number>_\d+)?{variant}\.{ending}")
    for variant in ("", r"\.\w+")
    for stem in ("(pytorch_|diffusion_pytorch_)?model(_fsdp)?", "adapter_model")
    for ending in ("safetensors", r"safetensors\.index\.json", "bin", r"bin\.index\.json")
]
_OTHERS = re.compile(
    r"(?P<entry>(optimizer|scheduler|scaler|sampler|dl_state_dict|custom_checkpoint|training_args)(_\d+)?)\.(pt|bin|pkl)"
)
_FSDP_FOLDERS = {"model": "pytorch_model_fsdp_0", "optimizer": "optimizer_0"}  # With SHARDED_STATE_DICT.
_ADAPTER_SCALE = ("lora_alpha", "alpha", "alpha_pattern", "use_rslora")  # Settings that no shape gives away.
_RANDOM = re.compile(r"(rng_state|random_states)(_(?P<rank>\d{1,9}))?\.(pth|pkl)")


def read_index(location: Location, index: dict[str, Any], resources: ExitStack) -> Found:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CorruptError(
            f"{location} is JSON, but not an index of weights: it has no weight_map of file names. "
            "Pass the checkpoint's folder."
        )
    found, shards = Found({}, "sharded weights"), {}
    for name in dict.fromkeys(weight_map.values()):
        part = read_source(open_part(location.parent, name, location, resources), resources)
        shards[name], found.format = found.include(part), f"sharded {part.format}"
    for key, name in weight_map.items():
        if not isinstance(shards[name], dict) or key not in shards[name]:
            raise damaged(location, f"it places {key} in {name}, which does not hold it")
        found.data[key] = shards[name][key]
    return found


def weight_files(names: list[str]) -> dict[str, str]:
    files: dict[str, str] = {}
    for pattern in _WEIGHTS:
        for match in filter(None, map(pattern.fullmatch, names)):
            files.setdefault(f"model{match['number'] or ''}", match[0])
    return dict(sorted(files.items(), key=lambda item: (len(item[0]), item[0])))


def _home_of_weights(folder: Location, names: list[str]) -> Location:
    """In a Trainer's checkpoint, an adapter that is not called "default" is in a subfolder of its name."""
    if "trainer_state.json" not in names or weight_files(names):
        return folder
    adapters = [
        child for child in map(folder.child, names) if child.is_dir() and "adapter_config.json" in child.names()
    ]
    return adapters[0] if len(adapters) == 1 else folder


def read_folder(folder: Location, names: list[str], resources: ExitStack) -> Found | None:
    """None if the folder has no weights under the names that these tools use."""
    home = _home_of_weights(folder, names)
    files = weight_files(names if home is folder else home.names())
    if not files and _FSDP_FOLDERS["model"] not in names:
        if shards := [name for name in names if re.search(r"-\d{5}-of-\d{5}\.", name)]:
            raise CorruptError(f"{folder} holds {abridge(shards)} without their index.json. Copy the whole folder.")
        return None
    found = Found({}, "Hugging Face model", info={} if home is folder else {"adapter": home.name})
    if (whole := files.get("model")) and f"{whole}.index.json" in names:  # `save_pretrained` leaves the older one.
        found.info["notes"] = [
            f"the folder has both {whole} and {whole}.index.json, and the first was read; remove the older one"
        ]
    for entry, name in files.items():
        source = open_part(home if entry == "model" else folder, name, folder, resources)
        if is_tensor_file(source):
            return None
        if name.endswith(".json"):
            part = read_index(folder.child(name), read_json(source), resources)
        else:
            part = read_source(source, resources)
        found.data[entry] = found.include(part)
    for entry, name in _FSDP_FOLDERS.items():
        inside = folder.child(name).names() if name in names and entry not in files else []
        if sharded := distributed.read_folder(folder.child(name), inside, resources):
            found.data[entry] = found.include(sharded).get(entry)
    add_training_state(found, folder, names, resources)
    if "trainer_state.json" in names or any(entry.startswith("optimizer") for entry in found.data):
        found.format = "Hugging Face Trainer" if "trainer_state.json" in names else "accelerate"
    with suppress(CorruptError):  # A load does not need this file, which people edit.
        config = read_json(open_part(folder, "config.json", folder, resources))
        versions = {"transformers": config.get("transformers_version"), "diffusers": config.get("_diffusers_version")}
        found.info["versions"] = {name: version for name, version in versions.items() if isinstance(version, str)}
    if "adapter_config.json" in home.names():
        config = read_json(open_part(home, "adapter_config.json", folder, resources))
        found.info["adapter_scale"] = {key: config[key] for key in _ADAPTER_SCALE if key in config}
    return found


def add_training_state(found: Found, folder: Location, names: list[str], resources: ExitStack) -> None:
    """What the Trainer and accelerate write beside the weights."""
    for match in filter(None, map(_OTHERS.fullmatch, names)):
        source = open_part(folder, match[0], folder, resources)
        found.data[match["entry"]] = found.include(read_source(source, resources))
    if "trainer_state.json" in names:
        progress = read_json(open_part(folder, "trainer_state.json", folder, resources))
        found.data |= {key: value for key, value in progress.items() if key not in found.data}
    _add_random(found, folder, names, resources)


def _add_random(found: Found, folder: Location, names: list[str], resources: ExitStack) -> None:
    """Each process wrote a file. This one takes that of its own rank, or else the first."""
    files = {int(match["rank"] or 0): match[0] for match in map(_RANDOM.fullmatch, names) if match}
    if not files:
        return
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if distributed else 0
    rank = rank if rank in files else min(files)
    saved = found.include(read_source(open_part(folder, files[rank], folder, resources), resources))
    found.data["rng"] = SavedRandom(generator_states(saved, rank))
    found.info |= {"rank": rank, "world_size": len(files)}
