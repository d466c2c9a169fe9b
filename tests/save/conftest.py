import threading

import pytest

from resumable._save.staging import Staged


@pytest.fixture
def copy_may_start(monkeypatch):
    """An overlapped save copies nothing until this event is set, which makes its race certain."""
    event, finish = threading.Event(), Staged.finish

    def held(staged):
        assert event.wait(120)
        finish(staged)

    monkeypatch.setattr(Staged, "finish", held)
    yield event
    event.set()
