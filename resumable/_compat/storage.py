"""Private names of fsspec."""

from . import Private

# Reads a range without the file's cursor, and unlike `cat_file` holds to the version that was opened.
fetch_range = Private("fsspec", "_fetch_range")
