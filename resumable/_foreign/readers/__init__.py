"""A reader for each of the other tools' formats."""
