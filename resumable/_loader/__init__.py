"""A DataLoader that resumes in the middle of an epoch."""

from .loader import ResumableLoader, cursor_of

__all__ = ["ResumableLoader", "cursor_of"]
