"""A call that does not fit the checkpoints that it names."""

from .._errors import MismatchError


class UsageError(MismatchError, ValueError):
    """The call cannot be carried out as given. Nothing was written."""
