"""Waiting for another thread in a way that an interrupt cannot spoil."""

import threading


class Latch:
    """Like `threading.Event`, which an interrupt at the wrong moment leaves holding the lock that `set` needs."""

    def __init__(self) -> None:
        self.is_open = False
        self._wake = threading.Lock()
        self._wake.acquire()

    def open(self) -> None:
        """Once only."""
        self.is_open = True
        self._wake.release()

    def wait(self) -> None:
        while not self.is_open:
            self._wake.acquire(timeout=0.05)  # The lock wakes one waiter, and the timeout any others.
