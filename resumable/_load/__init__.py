"""The one way in: plan, verify, warn, apply."""

from .applying import carry_out
from .planning import make_plan, raise_mismatches

__all__ = ["carry_out", "make_plan", "raise_mismatches"]
