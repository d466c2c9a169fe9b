"""A dataset without indices. An epoch starts in the middle from a bookmark, or by reading up to there again."""
