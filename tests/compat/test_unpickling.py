import io
import pickle

import pytest

from resumable import UnsupportedError, read
from resumable._compat import unpickling


def test_the_unpickler_uses_each_replaced_part():
    seen = []

    def push(*node):
        unpickling.STACK(machine).append(node)

    def spy(machine):
        seen.append((unpickling.POP_MARK(machine)(), unpickling.READ(machine)(1)))

    machine = unpickling.unpickler(
        io.BytesIO(b"\x80\x02(K\x07\xff!(U\x01a(K\x01K\x02o\x82\x05l."),
        opcodes=unpickling.stock_opcodes() | {0xFF: spy},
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
