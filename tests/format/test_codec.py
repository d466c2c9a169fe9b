"""Values come back with their types and their bits."""

import collections
import pathlib
from argparse import Namespace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from resumable import ResumableState, UnsupportedError

from ..support import assert_same

keys = st.one_of(
    st.none(), st.booleans(), st.integers(), st.text(st.characters()), st.binary(), st.tuples(st.integers())
)
arrays = npst.arrays(
    st.one_of(npst.scalar_dtypes(), npst.unicode_string_dtypes()), npst.array_shapes(min_dims=0, min_side=0)
)
scalars = st.one_of(
    keys,
    st.floats(),
    st.complex_numbers(),
    st.integers(min_value=2**200),
    st.sets(keys),
    st.frozensets(keys),
    arrays,
    npst.from_dtype(np.dtype("float32")).map(np.float32),
    npst.arrays("float32", npst.array_shapes(min_dims=0, min_side=0)).map(torch.from_numpy),
    st.tuples(st.one_of(st.floats(), st.integers(), st.booleans()), st.integers(60, 70)).map(lambda x: [x[0]] * x[1]),
)
values = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(keys, inner, max_size=4),
        st.dictionaries(keys, inner, max_size=4).map(collections.OrderedDict),
    ),
    max_leaves=10,
)


def round_trip(value, path):
    ResumableState(value=value).save(path, durable=False)
    state = ResumableState(value=None)
    assert state.load(path).exact
    return state.value


@settings(max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(value=values)
def test_any_plain_value_round_trips(value, path):
    assert_same(round_trip(value, path), value)


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter({3: 2, "a": -1}),
        collections.deque([1, 2.0], maxlen=5),
        collections.defaultdict(list, a=[1]),
        pathlib.Path("runs/a"),
        pathlib.PureWindowsPath("C:/runs"),
        Namespace(lr=0.1, name="\ud800"),
        torch.bfloat16,
        torch.device("cuda:3"),
        torch.Size([2, 3]),
        np.dtype("<i2"),
        np.str_(""),
        np.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")]),
        range(1, 9, 2),
        bytearray(b"x" * 5000),
        [np.float32(1.5)] * 100,
        [torch.tensor(1.5) * i for i in range(100)],
        [1, 2.0] * 50,
        {"__metadata__": torch.ones(1), 1: torch.ones(2), "1": torch.zeros(2)},
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1 + 2j]).conj().imag,
        torch.arange(3.0).expand(4, 3),
        torch.eye(3).to_sparse(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_special_values_round_trip(value, path):
    loaded = round_trip(value, path)
    assert_same(loaded, value)
    for attribute in ("maxlen", "default_factory"):
        assert getattr(loaded, attribute, None) == getattr(value, attribute, None)
    assert safetensors.torch.load_file(path)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "name",
    [
        "float16",
        "bfloat16",
        "float64",
        "int8",
        "uint16",
        "uint64",
        "complex32",
        "complex64",
        "complex128",
        "float8_e5m2fnuz",
        "float8_e4m3fn",
    ],
)
def test_every_dtype_keeps_its_bits_and_safetensors_opens_the_file(name, path):
    tensor = torch.randint(0, 256, (2, 32), dtype=torch.uint8).view(getattr(torch, name))
    assert_same(round_trip(tensor, path), tensor)
    assert_same(
        safetensors.torch.load_file(path)["value"].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)
    )


def test_a_large_tensor_in_another_layout_keeps_its_values_and_its_layout(path):
    tensor = torch.randn(3, 700, 1100).permute(0, 2, 1)
    loaded = round_trip(tensor, path)
    assert torch.equal(loaded, tensor) and loaded.stride() == tensor.stride()
    assert torch.equal(safetensors.torch.load_file(path)["value"], tensor)


class Holder:
    def __init__(self, value):
        self.state_dict, self.load_state_dict = lambda: {"deep": [0, value]}, print


def cycle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda: 1, "function"),
        (object(), "builtins.object"),
        (np.array([None]), "objects"),
        (torch.empty(2, device="meta"), "meta"),
        (cycle(), "contains itself"),
    ],
)
def test_a_state_dict_that_cannot_be_stored_is_refused_with_its_path(value, cause, path):
    ResumableState().save(path)
    before = path.read_bytes()
    with pytest.raises(UnsupportedError, match=f"extra/deep/1.*{cause}"):
        ResumableState(extra=Holder(value)).save(path)
    assert path.read_bytes() == before


def test_a_header_beyond_the_limit_is_refused(path):
    with pytest.raises(UnsupportedError, match="100,000,000"):
        ResumableState(text="x" * 100_000_001).save(path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("odd", [0, True, None, 2**70, 1j, "nan", np.float32(1), torch.tensor(1)], ids=repr)
@pytest.mark.parametrize("number", [float, int, np.float64, lambda x: torch.tensor(float(x))])
def test_one_odd_value_in_a_long_list_keeps_its_type_and_the_others_out_of_the_header(tmp_path, odd, number):
    def header_size(count):
        value = [*map(number, range(10)), odd, *map(number, range(count))]
        assert_same(round_trip(value, tmp_path / "a"), value)
        return int.from_bytes((tmp_path / "a").read_bytes()[:8], "little")

    assert header_size(300) < header_size(100) + 100
