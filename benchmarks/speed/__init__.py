"""How long saves and loads take, and how much memory."""
