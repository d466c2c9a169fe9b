"""The workings of `resumable.lightning`."""
