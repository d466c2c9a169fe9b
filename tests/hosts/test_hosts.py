"""torchrun on two hosts that share a folder: `make test-hosts`."""

import time
from contextlib import closing

import pytest

from . import job
from .network import Hosts

pytestmark = pytest.mark.hosts

# When, what happens, and to which host. A host that loses power is cut off first, so that it closes no connection.
FAULTS = {
    "fsdp": [("save", "cut", 1), ("load", "cut", 0), ("save", "kill", 0), ("load", "kill", 1), ("save", "power", 0)],
    "ddp": [("save", "power", 0), ("load", "power", 1)],
}
# Under FSDP2 the job saves in the background, so a survivor may be in training's own collectives, which only the
# group's timeout ends. The other is gloo's default.
TIMEOUTS = {"fsdp": 30, "ddp": 1800}
PROMPTLY = 150


@pytest.fixture
def hosts():
    with closing(Hosts()) as made:
        yield made


def logs(folder):
    return "\n".join(log.read_text()[-3000:] for log in sorted(folder.glob("log-*")))


def of_each_rank(folder, name):
    return [(folder / f"{name}-{rank}").read_text() for rank in range(2)]


def finish(hosts, folder, kind):
    folder.mkdir(exist_ok=True)
    processes = hosts.torchrun(folder, job.__file__, folder, kind, TIMEOUTS[kind])
    assert [process.wait(600) for process in processes] == [0, 0], logs(folder)
    return of_each_rank(folder, "end")


def suffer(hosts, folder, kind, when, what, victim):
    """Returns the seconds until the last host had given up."""
    processes = hosts.torchrun(folder, job.__file__, folder, kind, TIMEOUTS[kind], when, victim)
    while not (folder / "stalled").exists():
        assert all(process.poll() is None for process in processes), logs(folder)
        time.sleep(0.05)
    began = time.monotonic()
    if what != "kill":
        hosts.set_link(victim, "down")
    if what == "cut":
        (folder / "go").touch()
    else:
        processes[victim].kill()
    assert all(process.wait(PROMPTLY) != 0 for process in processes), logs(folder)
    taken = time.monotonic() - began
    if when == "load" or kind == "ddp":
        assert "Another rank has died" in (folder / f"log-{1 - victim}").read_text()
    hosts.set_link(victim, "up")
    for name in "stalled", "go":
        (folder / name).unlink(missing_ok=True)
    return taken


@pytest.mark.parametrize("kind", FAULTS)
def test_a_job_that_loses_its_link_or_a_host_ends_like_an_unbroken_one(kind, hosts, tmp_path):
    expected, folder, saved = finish(hosts, tmp_path / "unbroken", kind), tmp_path / "broken", 0
    folder.mkdir()
    for when, what, victim in FAULTS[kind]:
        taken = suffer(hosts, folder, kind, when, what, victim)
        print(f"{kind}, {what} at host {victim} in a {when}: all had stopped after {taken:.0f} s")
        if when == "save":
            assert min(map(int, of_each_rank(folder, "start"))) >= saved
            saved = max(int(file.read_text()) for file in folder.glob("saved-*"))
    assert finish(hosts, folder, kind) == expected
    assert min(map(int, of_each_rank(folder, "start"))) >= saved > 0
