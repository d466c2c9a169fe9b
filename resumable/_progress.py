"""A progress bar for work that turns out to be long."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(label: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Yield a function that counts bytes. A bar appears after two seconds, on a terminal, in the foreground only."""
    on_terminal = getattr(sys.stderr, "isatty", lambda: False)()
    if not on_terminal or threading.current_thread() is not threading.main_thread():
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True, delay=2, leave=False) as bar:
        yield bar.update
