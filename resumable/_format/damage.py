"""What is said of a file whose bytes are not what its format asks for."""

import pickle
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from .._errors import CorruptError, harmless
from .._report import printable

_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, RuntimeError, ArithmeticError, SyntaxError),
    *(pickle.UnpicklingError, struct.error),
)


def damaged(name: object, cause: str) -> CorruptError:
    return CorruptError(printable(f"{name} is damaged: {cause}. Copy it again, or use an earlier checkpoint."))


@contextmanager
def parsing(name: object, *others: type[Exception]) -> Iterator[None]:
    """Turns what data of the wrong form raises into `CorruptError`, with the original as its cause.

    It is for code that takes a file's content apart, and never for code that works on live objects.
    """
    malformed: tuple[type[Exception], ...] = _MALFORMED + others
    try:
        yield
    except EOFError:
        raise damaged(name, "it is cut short") from None
    except malformed as error:
        raise damaged(name, f"it cannot be parsed ({type(error).__name__}: {str(error)[:200]})") from harmless(error)
