import torch.distributed as dist

from resumable._compat.store import default_store


def test_the_default_store_keeps_what_is_left_in_it(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        default_store().set("word", "left")
        assert default_store().get("word") == b"left"
    finally:
        dist.destroy_process_group()
