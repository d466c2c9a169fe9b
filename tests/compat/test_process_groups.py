from datetime import timedelta

import torch.distributed as dist

from resumable._compat.process_groups import store_of, timeout_of


def test_a_group_still_tells_its_store_and_its_timeout(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=77))
    try:
        other = dist.new_group(timeout=timedelta(seconds=88))
        assert [timeout_of(group).seconds for group in (dist.group.WORLD, other)] == [77, 88]
        store_of(other).set("key", "value")
        assert store_of(other).check(["key"]) and not store_of(dist.group.WORLD).check(["key"])
    finally:
        dist.destroy_process_group()
