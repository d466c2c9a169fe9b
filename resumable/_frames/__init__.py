"""The variables of a running program, and which of them it may still read."""

from .variables import Variable, live_values, users_frames, users_namespaces, variables

__all__ = ["Variable", "live_values", "users_frames", "users_namespaces", "variables"]
