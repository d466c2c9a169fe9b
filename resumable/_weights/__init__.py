"""Weights on their own, in files that other tools open."""
