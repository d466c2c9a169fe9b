"""The one way in: plan, verify, warn, apply."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from ._distributed.group import Group, world
from ._distributed.shares import needs_group
from ._entries import Entry, Live, Registry
from ._entries.history import HistoryEntry
from ._entries.registry import OWN_RNG
from ._entries.value import ValueEntry
from ._errors import CheckpointError, MismatchError, warn
from ._format.lazy import fill
from ._format.snapshot import Saved, SavedConfig, SavedHistory, SavedValue, Snapshot
from ._garbage import collection_postponed
from ._plan.drift import note_versions
from ._plan.foreign import Wanted, claim, refusing_odd_forms
from ._plan.names import prefixes
from ._plan.options import Options
from ._plan.plan import Plan, Step
from ._plan.problems import Problem, argument, mismatch_error
from ._report import abridge, summarize

Bindings = dict[str, tuple[str, Saved]]  # By live name: the saved name, and what was saved.


@collection_postponed()
def make_plan(
    registry: Registry,
    snapshot: Snapshot,
    options: Options,
    group: Group,
    *,
    weights_only: bool = False,
    disposable: Collection[str] = (),
) -> Plan:
    """Raises `MismatchError` with all that does not fit. `disposable` are histories that only logging created."""
    grouped = group.process_group is not None
    rank, size = (group.rank, group.size) if grouped else world()
    snapshot.become(rank)
    snapshot.share = slice(group.rank, None, group.size)
    plan = Plan(options, snapshot.info, foreign=snapshot.foreign)
    plan.same_on_all_ranks = snapshot.entries.keys() - snapshot.per_rank if snapshot.other_ranks else set()
    entries = registry.entries(split=snapshot.info.get("containers", ()))
    live = Live(entries, rank=rank, grouped=grouped)
    bindings = _bind(plan, snapshot, live, registry)
    if weights_only:
        live.entries = entries = {name: entry for name, entry in entries.items() if entry.phase == 0}
        bindings = {name: binding for name, binding in bindings.items() if name in entries}
    elif (saved_size := snapshot.info.get("world_size", size)) != size:
        plan.note("world-size", "", "world size", f"{saved_size} saved, {size} here, so batches and draws will differ")
        for name in snapshot.per_rank:
            if name != "rng":
                plan.note("rank", name, "", "differed by rank; each rank takes its old self's, and a new one rank 0's")
    note_versions(plan)
    epoch = getattr(bindings.get("epoch", ("", None))[1], "value", None)
    plan.epoch = epoch if isinstance(epoch, (int, float)) else None

    for name, entry in sorted(entries.items(), key=lambda item: item[1].phase):
        if name in disposable and name not in bindings and not plan.skip.entry(name):
            plan.steps.append(Step(name, entry.value.clear))
        else:
            with refusing_odd_forms(plan, name):
                _plan_entry(plan, live, entry, bindings.get(name))
    for name, (_, saved) in bindings.items():
        if name not in entries and not plan.skip.entry(name):
            _plan_leftover(plan, live, registry, name, saved)
    if not grouped and live.is_sharded:
        raise needs_group("load(path)")
    for finish in plan.afterwards:
        with refusing_odd_forms(plan, next((entry.name for entry in live.of_kind("scheduler")), "")):
            finish()
    _suggest_entry_renames(plan, entries, bindings)
    _refuse_idle_options(plan, live, bindings, snapshot)
    raise_mismatches(plan, snapshot.name)
    return plan


def raise_mismatches(plan: Plan, source: str) -> None:
    if plan.problems:
        options = plan.options
        raise mismatch_error(
            source, plan.problems, {"rename": options.rename, "resize": options.resize, "skip": options.skip}
        )


def _bind(plan: Plan, snapshot: Snapshot, live: Live, registry: Registry) -> Bindings:
    bindings: Bindings = {}
    present = [name for name, saved in snapshot.entries.items() if getattr(saved, "value", True) is not None]
    names = plan.rename.entries(present, live.entries)
    replaced = {name for old, name in names.items() if name != old} if snapshot.foreign else ()
    for old, name in names.items():
        if old == name and name in replaced:  # As when rename={"ema": "model"} picks one of another tool's two copies.
            bindings[f"{name} (as saved)"] = old, snapshot.entries[old]
            continue
        if name in bindings:
            cure = "give each its own name in rename"
            plan.refuse(name, f"would be loaded from both {bindings[name][0]} and {old}", cure)
        elif name != old:
            plan.note("renamed", name, "", f"saved as {old}", exact=True)
        bindings[name] = old, snapshot.entries[old]
    placeholders = snapshot.entries.keys() - {*present, *bindings}
    bindings |= {name: (name, saved) for name, saved in snapshot.entries.items() if name in placeholders}
    for path in registry.containers:  # Outermost first. It may have held only plain data, or None, when saved.
        old, saved = bindings.get(path, ("", None))
        if isinstance(saved, SavedValue) and isinstance(saved.value, (dict, list, tuple)):
            items = saved.value.items() if isinstance(saved.value, dict) else enumerate(saved.value)
            bindings |= {f"{path}/{key}": (f"{old}/{key}", SavedValue(item)) for key, item in items}
            del bindings[path]
    if not snapshot.foreign:
        return bindings
    wanted = {
        name: Wanted(e.kind, e.shapes(live), e.value is None and name != "rng") for name, e in live.entries.items()
    }
    claimed = claim(plan, {name: saved for name, (_, saved) in bindings.items()}, wanted)
    return {name: (bindings[old][0] if old in bindings else old, saved) for name, (old, saved) in claimed.items()}


def _plan_entry(plan: Plan, live: Live, entry: Entry, binding: tuple[str, Saved] | None) -> None:
    saved_name, saved = binding or ("", None)
    plain = isinstance(entry, ValueEntry)
    skipped = plan.skip.entry(entry.name)
    if skipped or saved is None or (isinstance(saved, SavedValue) and saved.value is None and not plain):
        entry.plan_fresh(plan, live, skipped=skipped)
    elif saved.kind == entry.kind or (isinstance(saved, SavedValue) and entry.name != "rng"):
        entry.plan(plan, live, saved, saved_name)
    elif plain and entry.value is None:
        _note_unused(plan, entry.name, saved)
    else:
        plan.refuse(entry.name, f"is of kind {entry.kind} here, and was saved as {saved.kind}")


def _plan_leftover(plan: Plan, live: Live, registry: Registry, name: str, saved: Saved) -> None:
    """Plain data and histories that only the checkpoint has become entries, so that the next save keeps them."""
    parent, _, key = name.rpartition("/")
    holders = {*plan.info.get("containers", ()), *registry.containers}
    entry: Entry
    if isinstance(saved, SavedHistory):
        assign = partial(registry.values["metrics"].__setitem__, name.removeprefix("metrics/"))
        entry = HistoryEntry(name, [], assign)
    elif isinstance(saved, SavedConfig):
        return plan.note("config", name, "", "saved, but there is none here to compare", exact=True)
    elif not isinstance(saved, SavedValue) or name in ("metrics", "rng"):
        return _note_unused(plan, name, saved)
    elif not holders.intersection(prefixes(parent, "/")):
        entry = ValueEntry(name, None, partial(registry.set, "rng" if name == OWN_RNG else name))
    elif isinstance(holder := registry.containers.get(parent, [None])[0], dict) and not key.isdigit():
        entry = ValueEntry(name, None, partial(holder.__setitem__, key))
    else:
        return None if saved.value is None else _note_unused(plan, name, saved)
    if getattr(saved, "value", True) is not None:
        plan.note("added", name, "", "only in the checkpoint; it is an entry now", exact=True)
    return _plan_entry(plan, live, entry, (name, saved))


def _note_unused(plan: Plan, name: str, saved: Saved) -> None:
    plan.note("unused", name, "", "only in the checkpoint; register an entry of this name to load it")
    plan.unused.append(name)
    for weight in getattr(saved, "weights", ()):  # A glob may name a weight on either side.
        plan.skip.weight(name, weight)


def _suggest_entry_renames(plan: Plan, entries: Mapping[str, Entry], bindings: Bindings) -> None:
    spare = [name for name in plan.unused if hasattr(bindings[name][1], "weights")]
    for problem in plan.problems:
        if (
            problem.arguments == {"skip": [problem.entry]}
            and getattr(entries.get(problem.entry), "kind", "") == "module"
        ):
            names = entries[problem.entry].shapes(Live({})).keys()
            source = next((name for name in spare if names & vars(bindings[name][1])["weights"].keys()), None)
            if source is not None:
                spare.remove(source)
                problem.arguments = {"rename": {source: problem.entry}}
                problem.cure = f"if {source} was renamed, pass {argument('rename', {source: problem.entry})}"


def _refuse_idle_options(plan: Plan, live: Live, bindings: Bindings, snapshot: Snapshot) -> None:
    """An option that matches nothing is a typo, and ignoring it would load what the user meant to keep out."""
    if not (plan.skip.unmatched or plan.resize.unmatched or plan.rename.unmatched):
        return
    weights = {name: entry.shapes(live) for name, entry in live.entries.items() if entry.kind == "module"}
    saved = {name: getattr(record, "weights", ()) for name, (_, record) in bindings.items()}
    known = [*live.entries, *bindings, *snapshot.entries]
    for globs in (plan.skip, plan.resize):
        for name in known:
            globs.entry(name)
        for name, names in (*weights.items(), *saved.items()):
            for weight in names:
                globs.weight(name, weight)
    for name, names in saved.items():  # Entries that were skipped have not tried the rules.
        plan.rename.weights([name], names, weights.get(name, ()))
    stems = {prefix for names in (*weights.values(), *saved.values()) for name in names for prefix in prefixes(name)}
    idle: list[tuple[str, Collection[str]]] = [
        ("skip", plan.skip.unmatched),
        ("resize", plan.resize.unmatched),
        ("rename", plan.rename.unmatched),
    ]
    for option, texts in idle:
        for text in texts:
            close = difflib.get_close_matches(text.removesuffix(".*"), sorted({*known, *stems}), 1)
            if close and option != "rename" and any(f"{close[0]}.{leaf}" in stems for leaf in ("weight", "bias", "0")):
                close[0] += ".*"
            cure = (
                f'did you mean "{close[0]}"?'
                if close
                else f"correct or remove it; the entries are {abridge(known, 12)}"
            )
            if option == "rename":
                detail = f'"{text}" is not in the checkpoint, or "{plan.rename.rules[text]}" is not here'
            else:
                detail = f'"{text}" matches no entry and no weight, saved or here'
            plan.problems.append(Problem(option, detail, cure))


def carry_out(plan: Plan, snapshot: Snapshot, group: Group, mark: Callable[[bool], None] = lambda partly: None) -> None:
    """Verify, warn and apply. With several ranks, each stage ends on all before the next begins on any.

    `mark` is told when the state becomes partly loaded, and when it is whole again.
    """

    def verify() -> None:
        if not plan.options.dry_run:
            with collection_postponed():
                transfers = [transfer for step in plan.steps if step.prepare for transfer in step.prepare()]
            fill(transfers)
        snapshot.verify()

    def announce() -> None:
        if plan.warnings:
            warn(f"Resuming from {snapshot.name}, with these differences:\n{summarize(plan.warnings)}")

    group.agree(verify)
    if plan.options.dry_run:
        return
    group.agree(announce)
    ways_back: list[Callable[[], object]] = []
    try:
        group.agree(lambda: _apply_guarded([step for step in plan.steps if step.backup], ways_back, snapshot.name))
    except BaseException as error:
        try:
            for way_back in reversed(ways_back):
                way_back()
        except BaseException as failure:
            mark(True)
            raise _partly_loaded(snapshot.name, error) from failure
        raise
    mark(True)
    try:
        group.agree(lambda: [step.apply() for step in sorted(plan.steps, key=lambda s: s.last) if not step.backup])
    except Exception as error:
        raise _partly_loaded(snapshot.name, error) from error
    mark(False)


def _apply_guarded(steps: list[Step], ways_back: list[Any], source: str) -> None:
    """The steps that run the user's code go first, while all can still be undone."""
    for step in steps:
        assert step.backup is not None
        ways_back.append(step.backup())
        try:
            step.apply()
        except (CheckpointError, OSError):
            raise
        except Exception as error:
            raise MismatchError(
                f"{source} does not fit this run. Nothing was changed.\n"
                f"  {step.entry}  its own load code raised {type(error).__name__}: {error}\n"
                f"      start it fresh with {argument('skip', step.entry)}"
            ) from error


def _partly_loaded(source: str, cause: BaseException) -> CheckpointError:
    return CheckpointError(
        f"Loading {source} failed midway ({type(cause).__name__}: {cause}). The state is now partly loaded, and "
        "save() will refuse until a load succeeds."
    )
