"""The quick checks of `make test-gpu` run with the other tests too, so that they keep up with the library."""

from .checks import Copies, Graphs, Rnns, Steps

__all__ = ["Copies", "Graphs", "Rnns", "Steps"]
