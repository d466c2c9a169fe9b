"""The snapshot and its stored forms."""
