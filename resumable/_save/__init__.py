"""The one way out: capture, encode, divide among ranks, write."""
