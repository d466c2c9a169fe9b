"""`loop`, what it returns, and the iterator whose life is a pass."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from types import FrameType
from typing import Any, Generic, TypeVar

from .._code.flow import flow_of
from .._code.interpreter import Role, caller, raise_in
from .._errors import UnsupportedError
from .._plan.options import Options
from .._report import LoadReport
from .._run import Run
from .folders import use_folder
from .passes import Pass
from .script import Wrapper
from .session import Session
from .spelling import Consumer, for_loop_at, where

T = TypeVar("T")

_running: dict[int, Session] = {}  # By thread.


def loop(
    iterable: Iterable[T],
    directory: str | os.PathLike[str] | None = None,
    *,
    ignore: Iterable[str] = (),
    resume_options: Mapping[str, Any] | None = None,
    **run_options: Any,
) -> Loop[T]:
    """Make a `for` loop survive a kill: it saves between iterations, and the next start goes on from there.

    The state is every variable that the program may still read, and all that those reach. The outermost loop names the
    folder. An inner loop takes only its iterable and joins the loop that is running, or else just iterates.

    Args:
        iterable: A range, a sequence, a `DataLoader` or any other iterable, also under `enumerate`, `zip` or `tqdm`.
        directory: A local folder or an fsspec URL.
        ignore: Globs of the variables, or parts of them, that are neither saved nor compared.
        resume_options: The options of `Run.resume`, such as `rename`, `resize`, `skip` and `init`.
        **run_options: Those of `Run`. Without `every_steps` or `every_seconds` it saves every ten minutes. It also
            saves at the end, on SIGTERM and on Ctrl-C. `keep_best` names a variable.

    Raises:
        MismatchError: At the first item, if the folder's checkpoint does not fit. Nothing was changed.
        OSError: At the first item, if the folder cannot be written.
        UnsupportedError: At the first item, if the loop is written in a way that cannot resume.

    Examples:
        >>> import tempfile
        >>> def train(epochs, folder):
        ...     total = 0
        ...     for epoch in loop(range(epochs), folder):
        ...         print("epoch", epoch)
        ...         total += 10
        ...     return total
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     train(1, folder), train(2, folder)
        epoch 0
        epoch 1
        (10, 20)
    """
    if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
        hint = f" To count, write loop(range({iterable}), ...)." if type(iterable) is int else ""
        raise TypeError(f"loop takes an iterable first, and a {type(iterable).__name__} is none.{hint}")
    if (
        isinstance(iterable, (str, os.PathLike))
        and directory is not None
        and not isinstance(directory, (str, os.PathLike))
    ):
        raise TypeError('loop takes the iterable first and then the folder, as in loop(range(10), "runs/a").')
    given = [*run_options, *["ignore"] * bool(ignore), *["resume_options"] * (resume_options is not None)]
    if directory is None and given:
        raise TypeError(
            f'loop was given {", ".join(given)} and no folder. Write loop(iterable, "runs/a", ...) for the outermost '
            "loop. An inner loop takes only its iterable."
        )
    frame, session = caller(), None
    if directory is not None:
        if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
            raise TypeError(
                f'loop takes a folder after the iterable, as in loop(range(10), "runs/a"); got {directory!r}.'
            )
        if _session_for(frame) is not None:
            raise TypeError(
                f"{where(frame)}: this loop runs inside another, so it takes only its iterable. For separate runs, "
                "leave the loop around them unwrapped."
            )
        _check_resume_options(resume_options or {})
        session = Session(use_folder(directory, frame), ignore, resume_options or {}, run_options)
    return (SizedLoop if isinstance(iterable, Sized) else Loop)(iterable, session, frame)


def _check_resume_options(options: Mapping[str, Any]) -> None:
    """Or a mistake in them would show only at the first resume."""
    if not isinstance(options, Mapping):
        raise TypeError(f'resume_options is a dict, as in resume_options={{"skip": ["head.*"]}}; got {options!r}.')
    if refused := options.keys() & {"dry_run", "only"}:
        raise TypeError(f"A loop resumes with all of its state, so resume_options takes no {min(refused)}. Use skip.")
    Options.parse(**{key: value for key, value in options.items() if key not in ("init", "storage_options")})


def _session_for(frame: FrameType) -> Session | None:
    """The session that this frame runs in. Passes that were left unseen are ended first."""
    session = _running.get(threading.get_ident())
    if session is None or session.pid != os.getpid() or session.is_reading:
        return None
    while session.passes and not session.passes[-1].is_running(frame):
        if len(session.passes) > 1:
            session.leave(session.passes[-1], None)
        else:
            session.close(GeneratorExit())
    if not session.passes:
        _running.pop(threading.get_ident(), None)
    return session if session.passes else None


class Loop(Wrapper, Generic[T]):
    """What `loop` returns. It also shows the attributes of its iterable, such as a loader's `dataset`."""

    def __init__(self, iterable: Iterable[T], session: Session | None, frame: FrameType) -> None:
        self.iterable = iterable
        self._session, self._is_outermost, self._is_used = session, session is not None, False
        self._made_at, self._thread = (frame.f_code, frame.f_lasti), threading.get_ident()

    @property
    def run(self) -> Run | None:
        """The `Run` that saves it, for `best` and `checkpoints`. Its `save()` waits for the iteration's end."""
        return None if self._session is None else self._session.run

    @property
    def report(self) -> LoadReport | None:
        """What the resume has found. None before the first item, and complete once the innermost loop has gone on."""
        return None if self._session is None else self._session.report

    def __iter__(self) -> Iterator[T]:
        return _Iteration(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "iterable":
            raise AttributeError(name)
        return getattr(self.iterable, name)

    def _enter(self, iterator: _Iteration[T], frame: FrameType) -> tuple[Session, Pass, bool] | None:
        """Start a pass, and say whether it has anything left to do. None if it just iterates."""
        outer = _session_for(frame)
        consumer = Consumer.of(frame, outer.passes[-1].frames if outer else [])
        session = self._own_session(consumer, outer) if self._is_outermost else self._joined_session(consumer, outer)
        if session is None:
            return None
        wrappers = consumer.wrappers(iterator, self, self._made_at)
        self._session, self._is_used = session, True
        pass_, goes_on = (session.begin if self._is_outermost else session.join)(self.iterable, consumer)
        _running[threading.get_ident()], pass_.has_zip = session, wrappers.has_zip
        wrappers.call_when_bar_is_left(weakref.WeakMethod(iterator.dropped))
        return session, pass_, goes_on and wrappers.skip(pass_.source.served - pass_.repeats)

    def _own_session(self, consumer: Consumer, outer: Session | None) -> Session | None:
        last = consumer.chain[-1]
        if self._is_used or outer is not None:
            raise UnsupportedError(f"{where(last)}: call loop(...) with its folder anew for each `for` statement.")
        if consumer.takes_one and (len(consumer.chain) > 1 or last.f_code is not self._made_at[0]):
            raise _taken_ahead(last, "next()")
        statement = for_loop_at(last)
        if consumer.gathers and statement is not None and flow_of(last.f_code).has(Role.CALL, statement):
            raise UnsupportedError(
                f"{where(last)}: a resume cannot restore what a comprehension has gathered. Write a `for` statement "
                "that appends to a list."
            )
        return self._session

    def _joined_session(self, consumer: Consumer, outer: Session | None) -> Session | None:
        last, makers = consumer.chain[-1], _running.get(self._thread)
        if (
            outer is None
            and makers is not None
            and makers.passes
            and not makers.is_reading
            and makers.pid == os.getpid()
        ):
            raise _taken_ahead(last, "another thread")
        if outer is not None and consumer.takes_one:
            raise _taken_ahead(last, "next()")
        return None if consumer.gathers else outer  # No save can fall inside a result that no variable holds.


class SizedLoop(Loop[T]):
    def __len__(self) -> int:
        return len(self.iterable)


def _taken_ahead(frame: FrameType, taker: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where(frame)}: {taker} takes the items of loop(...), so a resume could not tell where the program stood. "
        "Write `for batch in loop(...)`, with any prefetcher inside the brackets. To take batches with next(), write "
        "batches = resumable.ResumableLoader(dataloader).forever() before the outermost loop."
    )


class _Iteration(Iterator[T]):
    """Python drops it as the `for` statement is left, which is how a `break` or an exception is seen."""

    def __init__(self, made_by: Loop[T]) -> None:
        self._loop = made_by
        self._plain: Iterator[T] | None = None
        self._session: Session | None = None
        self._pass: Pass | None = None
        self._began_alone = False

    def __next__(self) -> T:
        session, pass_ = self._session, self._pass
        if session is None or pass_ is None:
            return self._first(caller())
        if pass_ not in session.passes:
            raise _taken_ahead(caller(), "more than one `for` statement")
        try:
            return session.advance(pass_)
        except StopIteration:
            self._end(None, is_exhausted=True)
            raise
        except BaseException as error:
            self._abandon(error)
            raise

    def _first(self, frame: FrameType) -> T:
        if self._plain is None and (entered := self._loop._enter(self, frame)):  # noqa: SLF001
            return self._go_on(*entered)
        if self._plain is None:
            self._plain, self._began_alone = iter(self._loop.iterable), _session_for(frame) is None
        elif self._began_alone and _running and (session := _session_for(frame)) and frame in session.passes[-1].frames:
            raise _taken_ahead(frame, "next()")
        return next(self._plain)

    def _go_on(self, session: Session, pass_: Pass, goes_on: bool) -> T:
        self._session, self._pass = session, pass_
        if not goes_on:
            self._end(None, is_exhausted=True)
            raise StopIteration
        return next(self)

    def _release(self) -> tuple[Session, Pass] | None:
        session, pass_ = self._session, self._pass
        self._session, self._pass, self._plain = None, None, iter(())
        self._began_alone = False
        if session is None or pass_ not in session.passes or session.pid != os.getpid():
            return None
        if pass_ is session.passes[0]:
            for thread in [thread for thread, running in _running.items() if running is session]:
                del _running[thread]
        return session, pass_

    def _end(self, frame: FrameType | None, *, is_exhausted: bool = False) -> None:
        if released := self._release():
            session, pass_ = released
            session.end(frame) if pass_ is session.passes[0] else session.leave(pass_, frame, is_exhausted=is_exhausted)

    def _abandon(self, error: BaseException) -> None:
        if released := self._release():
            session, pass_ = released
            session.close(error) if pass_ is session.passes[0] else session.leave(pass_, None)

    def __del__(self) -> None:
        self.dropped()

    def dropped(self) -> None:
        if self._pass is None or sys.is_finalizing():
            return
        frame = self._pass.way_out()
        if frame is None:
            with suppress(KeyboardInterrupt):  # The body's own exception is on its way.
                self._abandon(GeneratorExit())
            return
        try:
            self._end(frame)
        except BaseException as error:
            raise_in(frame, error)
