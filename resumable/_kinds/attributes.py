"""Which attributes of an object its own state dict holds. The walk covers the others."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from .._format.tree import containers_and_leaves, is_bulk
from .._graph import Claims, is_leaf
from .._graph.forms import CONTENTS, DATA_FRAME, OPAQUE, form_of
from .._graph.holders import Holder
from .._graph.long import LONG
from .base import is_stateful


def claim_attributes(claims: Claims, owner: object, state: Any) -> None:
    """Leave to an object's own methods the attributes that its state holds, by name or by identity.

    What cannot be stored, such as an iterator, is taken to be made again by those methods too.
    """
    names = {key.strip("_") for key in state if isinstance(key, str)} if isinstance(state, Mapping) else ()
    parts = [part for part in containers_and_leaves(state) if not is_leaf(part)]
    held = set(map(id, parts))
    claims.cover(part for part in parts if isinstance(part, (torch.Tensor, np.ndarray)))
    form = form_of(owner)
    for name, value in form.attributes(owner).items() if isinstance(form, Holder) else ():
        is_data = is_leaf(value) or form_of(value) in (*CONTENTS, DATA_FRAME) or _is_plain_container(value)
        if (is_data and (name.strip("_") in names or id(value) in held)) or form_of(value) in OPAQUE:
            claims.hide(owner, name)
        elif _is_plain_container(value) and not is_bulk(value):
            items = list(value.values() if isinstance(value, dict) else value)
            if items and all(id(item) in held for item in items):
                claims.hide(owner, name)


def _is_plain_container(value: Any) -> bool:
    """A list of objects that have state dicts is none: the walk still looks for what those leave out."""
    if not isinstance(value, (dict, list, tuple, set, deque)):
        return False
    return not any(map(is_stateful, islice(value.values() if isinstance(value, dict) else value, LONG)))
