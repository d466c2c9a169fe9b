import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pytest

from .jobs import silence
from .processes import in_processes


@pytest.fixture(autouse=True)
def _quiet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    silence()


@pytest.fixture(scope="package")
def processes():
    """`processes(n, function, ...)` gives each rank's result, or None for one that was killed."""

    def run(size, function, *arguments):
        results = [
            data and pickle.loads(data) for data in warm.submit(in_processes, size, function, *arguments).result()
        ]
        if errors := [str(result) for result in results if isinstance(result, RuntimeError)]:
            raise RuntimeError("\n".join(errors))
        return results

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as warm:
        yield run
