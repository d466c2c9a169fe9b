"""Decisions about a load, made from names and descriptions. Nothing here changes a live object."""
