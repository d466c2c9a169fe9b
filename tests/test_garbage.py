"""Saves and loads hold the cycle collector back, and leave it as they found it."""

import gc
import io
import threading

import pytest
from torch import nn

from resumable import MismatchError, ResumableState, UnsupportedError
from resumable._garbage import collection_postponed


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_whether_or_not_the_work_succeeds(enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if enabled else gc.disable)()
    file = io.BytesIO()
    ResumableState(nn.Linear(2, 2)).save(file)
    ResumableState(nn.Linear(2, 2)).load(io.BytesIO(file.getvalue()))
    with pytest.raises(MismatchError):
        ResumableState(nn.Linear(2, 3)).load(io.BytesIO(file.getvalue()))
    with pytest.raises(UnsupportedError):
        ResumableState(odd=object()).save(io.BytesIO())
    assert gc.isenabled() == enabled


def test_another_thread_never_turns_the_collector_off():
    seen = []
    thread = threading.Thread(target=collection_postponed()(lambda: seen.append(gc.isenabled())))
    thread.start()
    thread.join()
    assert seen == [True]
