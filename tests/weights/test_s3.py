"""Sources and results on an S3 server."""

from safetensors.torch import load

import resumable
from resumable import ResumableState, Run
from tests.storage import conftest

from .models import Tied, assert_equal, mean_of

server = conftest.server


def test_a_run_is_read_exported_and_averaged(server):
    bucket, remote = server.new_bucket(), {"storage_options": server.options}
    state, models = ResumableState(Tied(9)), [Tied(0), Tied(1)]
    with Run(f"{bucket}/run", state, background=False, **remote) as run:
        for model in models:
            state.model.load_state_dict(model.state_dict())
            run.save()
    resumable.average(resumable.checkpoints(f"{bucket}/run", **remote), f"{bucket}/mean", **remote)
    resumable.export(f"{bucket}/run", f"{bucket}/last", **remote)
    assert_equal(load(server.client.cat_file(f"{bucket}/mean")), mean_of(models))
    assert_equal(load(server.client.cat_file(f"{bucket}/last")), models[1].state_dict())
    assert_equal(
        resumable.read(f"{bucket}/run", only="head.bias", **remote)["model"], {"head.bias": models[1].head.bias}
    )
