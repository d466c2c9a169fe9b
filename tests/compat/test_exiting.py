import multiprocessing.util
import threading

from resumable._compat import exiting


def test_python_still_has_the_hook_that_runs_before_thread_pools_stop():
    assert callable(exiting.REGISTER_ATEXIT(threading))


def test_the_call_comes_when_its_owner_is_collected():
    calls, owner = [], threading.Event()
    assert callable(exiting.FINALIZE(multiprocessing.util))
    exiting.when_gone(owner, lambda: calls.append(1))
    assert not calls
    del owner
    assert calls == [1]
