"""The one walk: what the roots reach, what has changed since a baseline, and putting that back in place."""
