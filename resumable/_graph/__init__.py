"""The one walk: what some roots reach, what has changed since a baseline, and putting that back in place."""

from .baseline import Baseline
from .changes import Changes
from .classes import is_users
from .description import Described, Description, describe
from .differences import is_clock
from .forms import is_handle, is_leaf
from .restoration import Restoration, Terms
from .unchanged import Note
from .undo import Undo, back_up
from .walk import Claims, Ignored, reach

__all__ = [
    "Baseline",
    "Changes",
    "Claims",
    "Described",
    "Description",
    "Ignored",
    "Note",
    "Restoration",
    "Terms",
    "Undo",
    "back_up",
    "describe",
    "is_clock",
    "is_handle",
    "is_leaf",
    "is_users",
    "reach",
]
