import io
import multiprocessing.util
import pickle
import threading

import pytest

from resumable import UnsupportedError, read
from resumable._compat import stdlib


def test_python_still_has_the_hook_that_runs_before_thread_pools_stop():
    assert callable(stdlib.REGISTER_ATEXIT(threading))


def test_the_call_comes_when_its_owner_is_collected():
    calls, owner = [], threading.Event()
    assert callable(stdlib.FINALIZE(multiprocessing.util))
    stdlib.when_gone(owner, lambda: calls.append(1))
    assert not calls
    del owner
    assert calls == [1]


def test_the_unpickler_uses_each_replaced_part():
    seen = []

    def push(*node):
        stdlib.STACK(machine).append(node)

    def spy(machine):
        seen.append((stdlib.POP_MARK(machine)(), stdlib.READ(machine)(1)))

    machine = stdlib.unpickler(
        io.BytesIO(b"\x80\x02(K\x07\xff!(U\x01a(K\x01K\x02o\x82\x05l."),
        opcodes=stdlib.stock_opcodes() | {0xFF: spy},
        decode_string=bytes.upper,
        instantiate=push,
        get_extension=push,
    )
    assert machine.load() == [b"A", (1, [2]), (5,)]
    assert seen == [([7], b"!")]


def test_no_pickle_is_read_where_a_part_has_moved(monkeypatch):
    monkeypatch.delattr(pickle._Unpickler, "_instantiate")
    with pytest.raises(UnsupportedError, match="_instantiate"):
        read(io.BytesIO(pickle.dumps({"a": 1})))
