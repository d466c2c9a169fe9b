"""Keeping Python's cycle collector out of work that makes many objects and no garbage."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_postponed() -> Iterator[None]:
    """Describing thousands of tensors sets off full collections, and each walks every object in the process.

    The switch is the whole process's, so this is for short work, not for bulk I/O. Only the main thread uses it:
    a data worker forked during a background write would inherit it for good.
    """
    if not gc.isenabled() or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        gc.disable()
        yield
        gc.enable()
    except BaseException:  # Unlike `finally`, this also covers an interrupt on the line before.
        gc.enable()
        raise
