"""The one way in: plan, verify, warn, apply."""

from .applying import carry_out
from .planning import make_plan
from .ranks import view_for_rank

__all__ = ["carry_out", "make_plan", "view_for_rank"]
