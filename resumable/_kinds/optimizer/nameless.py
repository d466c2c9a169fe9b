"""Names for optimizer state in torch's own layout, which goes by position."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..._format.lazy import LazyTensor
from ..._format.snapshot import SavedGroup, SavedOptimizer
from ..._plan.names import bare
from ..._plan.plan import Plan
from ..._report import abridge
from ..plausibility import odd_form, unexpected_form
from ..weights import Weights
from .merge import CODE_KEYS, MOVING_KEYS, Built
from .parts import Part
from .resize import expected_shape

_SAVED_MODELS = "the saved model's"


@dataclass
class Candidates:
    """The parameters that saved positions may stand for, by full name."""

    shapes: dict[str, tuple[int, ...] | None]  # Every parameter, in the model's order, with its shape when saved.
    optimized: list[str]  # In the live optimizer's order.
    group_sizes: list[int]  # Of the live optimizer.
    trainable: list[str]
    labels: dict[str, str]  # By any other name that a parameter goes by.
    known_state: bool  # Whether the optimizer is one of torch's, whose state has known shapes.
    weights: Weights


def is_torch_layout(data: object) -> bool:
    return (
        isinstance(data, Mapping)
        and isinstance(data.get("state"), Mapping)
        and isinstance(groups := data.get("param_groups"), (list, tuple))
        and all(isinstance(group, Mapping) and isinstance(group.get("params"), (list, tuple)) for group in groups)
        and all(isinstance(key, (int, str)) for group in groups for key in group["params"])
    )


def odd_optimizer_form(saved: Mapping[str, Any], live: Part) -> str | None:
    """Another tool's file may hold anything where the optimizer needs a dict or a number."""
    for key in (key for group in saved["param_groups"] for key in group["params"] if live.builtin):
        if not isinstance(state := saved["state"].get(key, {}), Mapping):
            return unexpected_form(f"the state of parameter {key} is a {type(state).__name__}")
    known = {key: value for group in live.groups for key, value in group.items() if key not in CODE_KEYS}
    known["initial_lr"] = known.get("lr")
    return next(filter(None, (odd_form(group, known) for group in saved["param_groups"])), None)


def name_state(plan: Plan, entry: str, data: Mapping[str, Any], live: Candidates) -> tuple[SavedOptimizer, set[str]]:
    """`data` under live names, and the parameters whose state is there but cannot be told apart."""
    listed = [key for group in data["param_groups"] for key in group["params"]]
    keys = list(dict.fromkeys(listed))  # A weight that two modules share is often listed twice.
    states = [data["state"].get(key, data["state"].get(str(key), {})) for key in keys]
    names = _given(plan, entry, listed, states, live) or _recorded(data, live)
    group_sizes = [len(set(group["params"])) for group in data["param_groups"]]
    names = names or _by_position(plan, entry, states, group_sizes, live)
    ambiguous: set[str] = set()
    if names is None:
        names, ambiguous = _by_shape(plan, entry, states, live)
    named = [name or f"position {index}" for index, name in enumerate(names)]
    by_key = dict(zip(keys, named, strict=True))
    groups: list[SavedGroup] = []
    for group in data["param_groups"]:
        settings = {key: value for key, value in group.items() if key not in CODE_KEYS}
        built = Built.of(settings, MOVING_KEYS)
        params = [by_key.pop(key) for key in group["params"] if key in by_key]
        groups.append({"params": params, "settings": settings, "built": built.values, "unknown": built.unknown})
    positions = {*keys, *map(str, keys)}
    extras = data.keys() - {"state", "param_groups", "type"}
    saved = SavedOptimizer(
        state={name: state for name, state in zip(named, states, strict=True) if state},
        groups=groups,
        type=data["type"] if isinstance(data.get("type"), str) else None,
        shared={key: value for key, value in data["state"].items() if key not in positions},
        own=data if extras else None,
    )
    return saved, ambiguous


def fits(state: object, shape: tuple[int, ...] | None, known_state: bool) -> bool:
    """Whether this can be the state of a parameter of this shape."""
    if shape is None or not isinstance(state, Mapping):
        return True
    tensors = {key: value.shape for key, value in state.items() if isinstance(value, LazyTensor)}
    known = [size == expected for key, size in tensors.items() if (expected := expected_shape(key, shape)) is not None]
    if known_state:
        return all(known)
    sizes = [size for size in tensors.values() if size]
    if known:
        return any(known)
    return not sizes or any(
        math.prod(s) == math.prod(shape) or (len(s) < len(shape) and set(s) <= set(shape)) for s in sizes
    )


def _resolver(live: Candidates) -> Callable[[str], str | None]:
    """A function from a name that a user or a file gives to the live full name, or to None."""

    exact: dict[str, set[str]] = defaultdict(set)
    loose: dict[str, set[str]] = defaultdict(set)
    # Saved spellings come first: after a rename, one name may mean different parameters on the two sides.
    for known in (live.weights.targets, live.labels):
        taken = set(exact)
        for spelling, target in known.items():
            target = live.labels.get(target, target)
            short = spelling.rpartition("/")[2]
            for key in {spelling, spelling.replace("/", "."), short} - taken:
                exact[key].add(target)
            loose[bare(short)].add(target)
    optimized = set(live.optimized)

    def resolve(name: str) -> str | None:
        for found in (exact.get(name), loose.get(bare(name.rpartition("/")[2]))):
            if found and len(choice := found & optimized or found) == 1:
                return next(iter(choice))
        return None

    return resolve


def _once(keys: Sequence[Any], names: Sequence[Any]) -> list[Any]:
    """Of a name for each place in the groups, those of the places where a parameter is first listed."""
    first: dict[Any, Any] = {}
    for key, name in zip(keys, names, strict=True):
        first.setdefault(key, name)
    return list(first.values())


def _given(
    plan: Plan, entry: str, listed: Sequence[Any], states: Sequence[object], live: Candidates
) -> list[str | None] | None:
    order = plan.options.order
    order = order.get(entry) if isinstance(order, Mapping) else order
    if order is None:
        return None
    order = _once(listed, order) if len(order) == len(listed) else order
    names: list[Any] = list(map(_resolver(live), order))
    if len(names) != len(states):
        fault = f"order has {len(names)} names, and the saved optimizer {len(states)} parameters"
    elif None in names:
        fault = f"order names no one parameter by {abridge([o for o, n in zip(order, names, strict=True) if not n])}"
    elif len(set(names)) < len(names):
        fault = f"order repeats {abridge([name for name, count in Counter(names).items() if count > 1])}"
    elif live.known_state and (
        wrong := [n for n, state in zip(names, states, strict=True) if not fits(state, live.shapes.get(n), True)]
    ):
        fault = f"order puts state of another shape on {abridge(wrong)}"
    else:
        return names
    cure = "list the parameters as the saved optimizer had them, group by group"
    plan.refuse(entry, fault, f'{cure}; for one of several optimizers, pass order={{"{entry}": [...]}}')
    return [None] * len(states)


def _recorded(data: Mapping[str, Any], live: Candidates) -> list[str | None] | None:
    recorded: list[Any] = []
    for group in data["param_groups"]:
        names = group.get("param_names", group["params"])
        if not isinstance(names, (list, tuple)) or len(names) != len(group["params"]):
            return None
        recorded += names
    recorded = _once([key for group in data["param_groups"] for key in group["params"]], recorded)
    if not all(isinstance(name, str) for name in recorded) or len(set(recorded)) < len(recorded):
        return None
    names = list(map(_resolver(live), recorded))
    found = [name for name in names if name is not None]
    if not found or len(set(found)) < len(found):
        return None
    return [name or f"{old} (as saved)" for name, old in zip(names, recorded, strict=True)]


def _orders(group_sizes: list[int], as_saved: list[str], live: Candidates) -> list[tuple[str, list[str]]]:
    """The orders in which scripts give an optimizer its parameters, the likeliest first, each with whose it is."""
    optimized = set(live.optimized)
    owners = {name.rpartition("/")[0] for name in optimized}
    near = [name for name in live.shapes if name.rpartition("/")[0] in owners]
    trainable = set(live.trainable)

    def is_vector(name: str) -> bool:
        return len(live.shapes[name] or ()) < 2

    own = [("the live optimizer's", live.optimized)]
    members = (optimized, trainable, set(near))
    of_the_model = [("the model's", [name for name in near if name in some]) for some in members]
    of_the_model.append(("the model's", list(live.shapes)))
    # One saved group was hardly built by the code that makes several now.
    was_split = len(group_sizes) == 1 and len(live.group_sizes) > 1
    return [
        *(of_the_model + own if was_split else own + of_the_model),
        ("the model's (matrices first)", sorted((name for name in near if name in optimized), key=is_vector)),
        (_SAVED_MODELS, as_saved),
    ]


def _by_position(
    plan: Plan, entry: str, states: Sequence[object], group_sizes: list[int], live: Candidates
) -> list[str | None] | None:
    def agrees(order: list[str]) -> bool:
        pairs = zip(states, order, strict=False)
        return len(order) == len(states) and all(fits(s, live.shapes.get(name), live.known_state) for s, name in pairs)

    owners = {name.rpartition("/")[0] for name in live.optimized}
    as_saved = [name for name in live.weights.saved if name in live.shapes and name.rpartition("/")[0] in owners]
    fitting = [(whose, order) for whose, order in _orders(group_sizes, as_saved, live) if agrees(order)]
    if not fitting:
        return None
    (whose, order), *rivals = fitting
    objection = _objection(states, order, as_saved, live) or _rival(states, order, rivals)
    detail = f"its state has no names and is taken to be in {whose} order{objection}"
    plan.note("assumed", entry, "", f"{detail}; if it is not, pass order=[...]", warn=bool(objection))
    return list(order)


def _rival(states: Sequence[object], order: list[str], rivals: list[tuple[str, list[str]]]) -> str:
    """Another order that fits as well and would move some state, if there is one."""
    for whose, other in rivals:
        moved = [name for state, name, instead in zip(states, order, other, strict=True) if state and name != instead]
        if moved and whose != _SAVED_MODELS:  # That one is for `_objection`, as its file may have sorted it.
            return f", though {whose} fits too and would give other state to {abridge(moved)}"
    return ""


def _objection(states: Sequence[object], order: list[str], as_saved: list[str], live: Candidates) -> str:
    """What the saved weights say against an order whose shapes agree, if anything."""
    known = {live.labels.get(name, name) for name in (*live.weights.saved, *live.weights.skipped)}
    owners = {name.rpartition("/")[0] for name in live.weights.saved} - {""}
    with_state = [name for name, state in zip(order, states, strict=True) if state]
    if new := [name for name in with_state if name not in known and name.rpartition("/")[0] in owners]:
        return f", though that gives state to {abridge(new)}, for which no weight was saved"
    members = set(order)
    before, now = ([name for name in names if name in members] for names in (as_saved, live.shapes))
    # Some formats sort their keys, and then say nothing about the model.
    model_was_reordered = order == now and before != now and before != sorted(before)
    if with_state and model_was_reordered and len(before) == len(states):
        pairs = zip(states, before, strict=True)
        if all(fits(state, live.shapes[name], live.known_state) for state, name in pairs):
            return ", though the saved model had its parameters in another"
    return ""


def _by_shape(plan: Plan, entry: str, states: Sequence[object], live: Candidates) -> tuple[list[str | None], set[str]]:
    # Unless the counts agree, the saved optimizer may have held parameters that the live one does not.
    pool = live.optimized if len(live.optimized) == len(states) else list(live.shapes)
    by_shape = defaultdict(list)
    for name in pool:
        by_shape[live.shapes.get(name)].append(name)
    options = [[s for s in by_shape if fits(state, s, live.known_state)] if state else [] for state in states]
    claims = Counter(shape for shapes in options for shape in shapes)
    names: list[str | None] = []
    for shapes in options:
        unique = len(shapes) == 1 and claims[shapes[0]] == 1 and len(by_shape[shapes[0]]) == 1
        names.append(by_shape[shapes[0]][0] if unique else None)
    ambiguous = {name for shape in claims for name in by_shape[shape]}.difference(names)
    if any(names):
        plan.note("reordered", entry, "", "its state has no names and was matched by shape", exact=True)
    return names, ambiguous
