"""A DataLoader that resumes in the middle of an epoch."""

from .loader import ResumableLoader

__all__ = ["ResumableLoader"]
