"""Private names of the fsspec filesystems."""

from . import Private

# The coroutine behind `call_s3`. fsspec's convention gives every coroutine a leading underscore.
call_s3 = Private("s3fs", "_call_s3")
