"""The hooks through which a rehearsal sees a script train and save. They change no number that it computes."""

from __future__ import annotations

import functools
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader
from xxhash import xxh3_64_hexdigest

from ..._compat.bookkeeping import LOADER_ITERATOR
from ..._engine import Engine
from ..._frames import environment
from ..._graph import is_users
from ..._loop.run import LoopRun
from ..._run import Run
from ..._run.verifier import Trail
from ..._storage import LocalPath, OpenFile
from .guard import Guard
from .journal import Journal
from .recorder import FirstRecorder, Recorder, ResumedRecorder

# They step an optimizer only to make it build its state.
_DUMMY_STEPPERS = ("torch.distributed.checkpoint", "resumable._kinds")
_ERRAND_SECONDS = 2.0
_COPIES = ("clone", "to", "cpu", "cuda", "__get__")  # A load may do these to a weight.


def attach(journal: Journal, guard: Guard) -> None:
    probe = Probe(journal, guard)
    probe.watch_saves()
    probe.watch_runs()
    probe.watch_loaders()
    probe.watch_threads()
    probe.watch_generators()
    probe.watch_bare_tensors()
    environment.watch()
    journal.note("attached")


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function or method by the decorated one, which gets the original as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return replace


class _OnGraph(TorchFunctionMode):
    """Tells of each operation that extends an autograd graph."""

    def __init__(self, tell: Callable[[], None]) -> None:
        super().__init__()
        self._tell = tell

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_a_copy = getattr(function, "__name__", "") in _COPIES
        if not torch.compiler.is_compiling() and getattr(result, "grad_fn", None) is not None and not is_a_copy:
            self._tell()
        return result


class Probe:
    def __init__(self, journal: Journal, guard: Guard) -> None:
        self._journal, self._plan, self._guard = journal, journal.plan, guard
        kind = FirstRecorder if journal.plan.stop is None else ResumedRecorder
        self._recorder: Recorder = kind(journal, self._wait_for_writes)
        self._stepping: list[Optimizer] = []  # More than one where an optimizer wraps another.
        self._engines: set[Engine] = set()
        self._is_adopted = False
        self._errands: list[threading.Thread | Future[Any]] = []
        self._has_a_run = self._is_saving_a_state = False
        guard.on_write, guard.on_read = self._wrote, self._recorder.read

        @_wrap(Optimizer, "__init__")
        def build(original: Any, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if not guard.has_optimizer:
                guard.has_optimizer = True
                journal.note("training")
                self._watch_steps()

    def _wrote(self, path: Path) -> None:
        """A script with a `Run` or a `loop` resumes from that, whatever else it saves, unless told otherwise."""
        if self._is_saving_a_state or not self._has_a_run or self._plan.needs:
            self._recorder.wrote(path)

    def _watch_steps(self) -> None:
        """Not before there is an optimizer, since `torch.compiler.disable` makes slow imports."""
        recorder = self._recorder

        def before(optimizer: Optimizer, args: object, kwargs: object) -> None:
            self._stepping.append(optimizer)
            if len(self._stepping) == 1 and not _is_dummy_step():
                with self._guard.paused():
                    recorder.before_step(optimizer)

        def after(optimizer: Optimizer, args: object, kwargs: object) -> None:
            self._stepping.pop()
            if not self._stepping and not _is_dummy_step():
                with self._guard.paused():
                    recorder.after_step(optimizer)

        def called(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
            if not torch.compiler.is_compiling() and recorder.wants_calls:
                with self._guard.paused():
                    recorder.called(args)

        register_optimizer_step_pre_hook(torch.compiler.disable(before))
        register_optimizer_step_post_hook(torch.compiler.disable(after))
        register_module_forward_pre_hook(called)

    def watch_saves(self) -> None:
        @_wrap(torch.serialization, "save")
        def save(original: Any, obj: object, f: object, *args: Any, **kwargs: Any) -> Any:
            with self._guard.saving(f):
                return original(obj, f, *args, **kwargs)

        torch.save = torch.serialization.save

        @_wrap(torch.jit.RecursiveScriptModule, "save")
        def save_script(original: Any, module: object, f: object, **options: Any) -> Any:
            with self._guard.saving(f):
                return original(module, f, **options)

        @_wrap(Engine, "capture")
        def capture(original: Any, *args: Any, **kwargs: Any) -> Any:
            """A trainer's plug-in captures, and leaves the writing to the trainer."""
            if not self._is_adopted:
                self._is_adopted = True
                self._journal.note("adopted")
            return original(*args, **kwargs)

        @_wrap(Engine, "save")
        def save_state(original: Any, engine: Engine, location: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(location, OpenFile):  # Whoever opened it has been seen doing so.
                return original(engine, location, *args, **kwargs)
            if not isinstance(location, LocalPath):
                self._guard.refuse("write", location)
            self._engines.add(engine)
            self._is_saving_a_state = True
            try:
                with self._guard.saving(location.path):
                    return original(engine, location, *args, **kwargs)
            finally:
                self._is_saving_a_state = False

    def watch_runs(self) -> None:
        """A run's folder moves into the scratch folder. One that saves by the clock is made to save early."""
        timed: set[int] = set()
        moved: dict[Path, Path] = {}

        @_wrap(LocalPath, "__init__")
        def locate(original: Any, location: LocalPath, path: str, *args: Any, **kwargs: Any) -> None:
            """For a script that reads its own run, as to export it."""
            whole = Path(path).expanduser().absolute()
            inside = (new / whole.relative_to(old) for old, new in moved.items() if whole.is_relative_to(old))
            original(location, str(next(inside, path)), *args, **kwargs)

        @_wrap(Run, "__init__")
        def build(original: Any, run: Run, directory: Any, *args: Any, **options: Any) -> None:
            if isinstance(directory, (str, os.PathLike)) and not Path(directory).resolve().is_relative_to(
                self._plan.out
            ):
                old = Path(directory).expanduser().absolute()
                known = (new / old.relative_to(above) for above, new in moved.items() if old.is_relative_to(above))
                moved[old] = directory = next(known, self._plan.out / f"run-{xxh3_64_hexdigest(os.fsencode(old))[:8]}")
                options["storage_options"] = None
            original(run, directory, *args, **options)
            self._has_a_run = True
            if options.get("every_seconds") and not options.get("every_steps"):
                timed.add(id(run))

        @_wrap(Trail, "write")
        def write_fingerprints(original: Any, trail: Trail) -> None:
            """Their file has the name of a checkpoint, and is none."""
            with self._guard.paused():
                original(trail)

        @_wrap(LoopRun, "counts_quietly")
        def counts_quietly(original: Any, run: LoopRun) -> bool:
            """A loop's shortcut would go past `step`."""
            return id(run) not in timed and original(run)

        @_wrap(Run, "step")
        def step(original: Any, run: Run, *args: Any, **kwargs: Any) -> Any:
            result = original(run, *args, **kwargs)
            if id(run) in timed and self._recorder.asks_for_checkpoint():
                run.save()
            return result

    def watch_loaders(self) -> None:
        @_wrap(DataLoader, "__iter__")
        def begin(original: Any, loader: DataLoader[Any]) -> Any:
            if loader.persistent_workers and loader.num_workers:
                with self._guard.paused():
                    self._recorder.began_persistent_pass(loader)
            iterator = original(loader)
            if loader.num_workers and sys.platform == "linux":
                # torch now handles this signal. A call that waits for the warden must go on after it, and not fail.
                signal.siginterrupt(signal.SIGCHLD, False)
            return iterator

        @_wrap(LOADER_ITERATOR, "__next__")
        def draw(original: Any, iterator: Any) -> Any:
            batch = original(iterator)
            self._recorder.passes.served(iterator, self._recorder.count)
            return batch

    def watch_threads(self) -> None:
        """A thread that saves belongs to the step at which it was started, however late it gets to write."""

        @_wrap(threading.Thread, "start")
        def start(original: Any, thread: threading.Thread) -> None:
            original(thread)
            if self._recorder.seeks_stop and is_users(sys._getframe(2).f_code):  # noqa: SLF001
                self._errands.append(thread)

        @_wrap(ThreadPoolExecutor, "submit")
        def submit(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            future = original(*args, **kwargs)
            if self._recorder.seeks_stop:
                self._errands.append(future)
            return future

    def watch_generators(self) -> None:
        """To tell a generator that was not restored from one that was drawn from afterwards."""

        def set_state(original: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._recorder.set_generators()
            return result

        for owner, name in (
            (torch.random, "set_rng_state"),
            (np.random, "set_state"),
            (random, "setstate"),
            (Engine, "restore"),
        ):
            _wrap(owner, name)(set_state)
        torch.set_rng_state = torch.random.set_rng_state

    def watch_bare_tensors(self) -> None:
        """In a script without modules, only the first use of a weight tells that the resume is over."""
        recorder = self._recorder
        if isinstance(recorder, ResumedRecorder) and recorder.calls_no_module:

            def computes() -> None:
                with self._guard.paused():
                    recorder.computes()

            _OnGraph(computes).__enter__()  # For the rest of the process.

    def _wait_for_writes(self) -> None:
        for engine in self._engines:
            engine.saver.wait(quietly=True)
        errands, self._errands = self._errands, []
        deadline = time.monotonic() + _ERRAND_SECONDS
        for errand in errands:
            seconds = max(0.0, deadline - time.monotonic())
            errand.join(seconds) if isinstance(errand, threading.Thread) else wait([errand], seconds)
        while self._guard.writers:
            time.sleep(0.01)


def _is_dummy_step() -> bool:
    frame: Any = sys._getframe(2)  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.optim", "torch._")):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(_DUMMY_STEPPERS)
