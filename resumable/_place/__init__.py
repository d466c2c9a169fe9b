"""Where a save stands in its loop. A resume goes on at the top, so it may skip some statements and repeat others."""
