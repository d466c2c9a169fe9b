import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from resumable._tools.rehearse.rehearsal import rehearse

from ..support import ROOT

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}


def calling(function, *arguments):
    """Under the name of a frozen module, so that its frames are not taken for the script's."""
    source = Path(__file__).with_name("warm.py").read_text() + f"\n{function}(*sys.argv[1:])"
    return ["-c", f"exec(compile({source!r}, '<frozen warm>', 'exec'), {{'__name__': 'warm'}})", *arguments]


@pytest.fixture(scope="session")
def python():
    """The words that stand for `python`."""
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "socket")  # Only a name: the socket is abstract, so a rehearsal lets it be.
        with subprocess.Popen(
            [sys.executable, *calling("serve", address)], env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE
        ) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield [sys.executable, "-I", "-S", *calling("ask", address)]
            finally:
                server.kill()


@pytest.fixture
def project(tmp_path, tmp_path_factory, monkeypatch):
    """The user's folder, as the working directory. What a rehearsal keeps goes to another of pytest's."""
    monkeypatch.setattr("tempfile.tempdir", temporary := str(tmp_path_factory.mktemp("t")))
    monkeypatch.setenv("TMPDIR", temporary)
    monkeypatch.chdir(tmp_path)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    return tmp_path


@pytest.fixture
def verdict_on(python, project):
    def run(script, **options):
        (project / "train.py").write_text(script.text)
        return rehearse([*python, "train.py", "{dir}"], **{"resume": script.resume, "after": script.after, **options})

    return run
