"""Starting the script, and ending every process that it has started."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from .journal import PLAN_VARIABLE, Journal, Plan
from .servers import without_a_warden

_STARTUP = Path(__file__).with_name("startup")
# As a package of its own, so that neither torch nor the rest of this one is imported.
_WARDEN = "import sys; sys.path.append(sys.argv[1]); from rehearse.warden import main; main(sys.argv[2:])"
_LONGEST_TMPDIR = 60  # The whole path of a socket may have 103 bytes.
_ENDINGS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Job:
    """The processes of one start. torchrun gives each rank a session of its own, so no one group holds them all."""

    def __init__(self, command: Sequence[str], plan: Plan) -> None:
        self.output = plan.records / "output"
        temporary = Path(plan.scratch, "tmp")
        temporary.mkdir(exist_ok=True)
        self._link = _short_name(temporary)
        if sys.platform == "linux":
            command = [sys.executable, "-I", "-S", "-B", "-c", _WARDEN, str(_STARTUP.parents[1]), *command]
        else:
            Journal(plan).note("unwatched", reason="it takes Linux")
            command = without_a_warden(command, plan.allowed)
        with self.output.open("wb") as output:
            self._first = subprocess.Popen(
                command,
                env=_environment(plan, self._link or temporary),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for the rehearsal, and would make some scripts save.
            )
        self._known: set[psutil.Process] = set()  # A `Process` is not mistaken for a later one with its id.
        self._born = psutil.Process(self._first.pid).create_time()
        self.adopt(self._first.pid)

    def adopt(self, pid: int) -> None:
        with suppress(psutil.Error):
            if (process := psutil.Process(pid)).create_time() >= self._born:
                self._known.add(process)

    def status(self, wait: float) -> int | None:
        """The first process's exit status, or None if it still runs after so many seconds. A warden does."""
        with suppress(subprocess.TimeoutExpired):
            return self._first.wait(wait)
        return None

    def find_children(self) -> None:
        """Without a warden, a process whose parent has ended can no longer be told for one of ours."""
        self._known = {process for process in self._known if process.is_running()}
        searched: set[psutil.Process] = set()
        for process in sorted(self._known, key=psutil.Process.create_time):
            if process not in searched:
                with suppress(psutil.Error):
                    searched.update(process.children(recursive=True))
        self._known |= searched

    def kill(self) -> None:
        stopped: set[psutil.Process] = set()
        self.find_children()
        while running := self._known - stopped:  # All are stopped first, so that none starts another meanwhile.
            for process in running:
                with suppress(psutil.Error):
                    process.suspend()
            stopped |= running
            self.find_children()
        if hasattr(os, "killpg"):
            with suppress(OSError):
                os.killpg(self._first.pid, signal.SIGKILL)
        for process in stopped:
            with suppress(psutil.Error):
                process.kill()
        self._first.wait()
        for _ in range(200):
            if not any(map(_is_alive, stopped)):
                break
            time.sleep(0.05)
        if self._link:
            self._link.unlink(missing_ok=True)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def caches() -> list[str]:
    """Where libraries keep what they download and compile. Such files look like checkpoints, and are none."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    hugging_face = Path(os.environ.get("HF_HOME") or home / "huggingface")
    torch_home = Path(os.environ.get("TORCH_HOME") or home / "torch")
    usual = [*(hugging_face / name for name in ("hub", "datasets", "xet")), torch_home / "hub", Path.home() / ".triton"]
    moved = (os.environ.get(name) for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR"))
    return [*map(str, usual), *filter(None, moved), *_compiler_cache()]


def _compiler_cache() -> list[str]:
    """If there is one. torch's default lies in the folder for temporary files, which the script is given another of."""
    named = [os.environ["TORCHINDUCTOR_CACHE_DIR"]] if "TORCHINDUCTOR_CACHE_DIR" in os.environ else []
    usual = os.path.join(tempfile.gettempdir(), f"torchinductor_{psutil.Process().username()}")
    return named or [usual] * os.path.isdir(usual)


def _short_name(folder: Path) -> Path | None:
    """A link to it, if its path leaves no room for the sockets that a loader's workers make there."""
    if os.name == "posix" and len(os.fsencode(folder)) > _LONGEST_TMPDIR:
        with suppress(OSError):
            (link := Path("/tmp", f"{folder.parent.name}-tmp")).symlink_to(folder)
            return link
    return None


def _environment(plan: Plan, temporary: Path) -> dict[str, str]:
    return {
        "WANDB_MODE": "disabled",  # A rehearsal is no experiment.
        "HF_HUB_DISABLE_XET": "1",  # Its requests cannot be seen, so that a download would pass for an upload.
        "JOBLIB_TEMP_FOLDER": str(temporary),  # The arrays that it hands to its workers are named like checkpoints.
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(temporary),
        "TORCHINDUCTOR_CACHE_DIR": next(iter(_compiler_cache()), str(temporary / "torchinductor")),
        PLAN_VARIABLE: plan.as_text(),
    }


@contextmanager
def _handling(handler: Any) -> Iterator[None]:
    """Of the signals that end a program. Those that it ignores, as under nohup, stay ignored."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [n for n in _ENDINGS if in_main_thread and signal.getsignal(n) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects the signals that would end this process, and raises the first again once the block has cleared up."""
    caught: list[int] = []
    try:
        with _handling(lambda number, frame: caught.append(number)):
            yield caught
    finally:
        if caught:
            signal.raise_signal(caught[0])
