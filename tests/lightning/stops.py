"""Jobs that are saved in mid-epoch, and what their resumes report."""

import pytest

from resumable import ResumeWarning

from ..support import Net
from .jobs import Learner, SaveIn, fit, loader, outcome, report_of


def job_with(module=Learner, train=loader, **settings):
    return lambda: (module(), {"train_dataloaders": train()}, dict(settings))


def saved(job=None, *callbacks, hook="on_train_batch_end", index=1, folder="saved", **settings):
    """The path of a checkpoint in mid-epoch, and the outcome of the run that went on after it."""
    saver = SaveIn(folder, [hook])
    expected = outcome(fit(job or job_with(), saver, *callbacks, **settings))
    return saver.paths[index], expected


def swapped():
    net = Net()
    net._modules = {name: net._modules[name] for name in reversed(net._modules)}
    return Learner(net)


def assert_named(cause, job, path, **settings):
    with pytest.warns(ResumeWarning) as caught:
        resumed = fit(job, resume=path, **settings)
    assert any(cause in str(warning.message) for warning in caught)
    assert not report_of(resumed).exact and cause in str(report_of(resumed))
    assert resumed.current_epoch == 2
    return resumed
