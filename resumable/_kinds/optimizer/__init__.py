"""Optimizers, with their state keyed by parameter name."""
