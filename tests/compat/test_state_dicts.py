from torch import nn

from resumable._compat.state_dicts import versions_of, with_versions


def test_torch_writes_and_reads_versions_where_we_do():
    norm, seen = nn.BatchNorm1d(1), []
    assert versions_of(norm.state_dict()) == {"": {"version": 2}}
    norm.register_load_state_dict_pre_hook(lambda module, weights, prefix, versions, *_: seen.append(versions))
    norm.load_state_dict(with_versions(norm.state_dict(), {"": {"version": 7}}))
    assert seen == [{"version": 7}]
