"""Importing the library changes nothing, and a script imports only what it uses."""

import resumable

from .support import run_python

_IMPORTING = """
import atexit, gc, logging, random, signal, sys, threading, warnings
import numpy.random, torch, concurrent.futures.thread
from torch.distributed.algorithms.join import Join
from torch.optim import optimizer

def surroundings():
    return [
        dict(optimizer._global_optimizer_pre_hooks), dict(optimizer._global_optimizer_post_hooks),
        list(threading._threading_atexits), threading.active_count(), gc.isenabled(), list(logging.root.handlers),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist(),
        dict(vars(Join)), torch.serialization.get_safe_globals(),
    ]

before = surroundings()
import resumable
assert not [name for name in sys.modules if name.startswith("resumable._kinds")]
resumable.ResumableState
assert not [name for name in sys.modules if name.startswith(("resumable._tools", "resumable._foreign"))]
from resumable import *
assert surroundings() == before
"""


def test_importing_has_no_side_effect():
    result = run_python(_IMPORTING)
    assert result.returncode == 0, result.stderr


def test_every_public_name_is_there_and_listed():
    assert all(hasattr(resumable, name) for name in resumable.__all__)
    assert set(resumable.__all__) <= set(dir(resumable))
    assert not hasattr(resumable, "nothing")
