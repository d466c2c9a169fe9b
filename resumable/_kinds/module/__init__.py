"""Modules: their weights, buffers and gradients."""
