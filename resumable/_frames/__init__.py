"""The variables of a running program, and which of them it may still read."""

from .process import Process, users_code
from .variables import Variable, live_values, users_frames, users_namespaces, variables

__all__ = ["Process", "Variable", "live_values", "users_code", "users_frames", "users_namespaces", "variables"]
