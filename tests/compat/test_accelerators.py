import pytest
import torch

from resumable._compat.accelerators import run_queued_seeds_first


@pytest.mark.parametrize("name", ["cuda", "xpu"])
def test_a_queued_seed_moves_to_the_ordinary_queue(name, monkeypatch):
    backend = getattr(torch, name)
    monkeypatch.setattr(backend, "_initialized", False)
    monkeypatch.setattr(backend, "_queued_calls", [])
    monkeypatch.setattr(backend, "_lazy_seed_tracker", type(backend._lazy_seed_tracker)())
    backend.manual_seed_all(1)
    ((seeding, _),) = filter(None, backend._lazy_seed_tracker.get_calls())
    run_queued_seeds_first(backend)
    assert [call for call, _ in backend._queued_calls] == [seeding]
    assert seeding not in [call for call, _ in backend._lazy_seed_tracker.get_calls()]
