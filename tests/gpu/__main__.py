"""`make test-gpu`: all that needs a GPU. It uses unittest, so that torch and the library's dependencies are enough."""

import os
import sys
import unittest

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it once, and needs it to be deterministic.

import torch

from . import checks

if __name__ == "__main__":
    torch.use_deterministic_algorithms(True)
    result = unittest.main(checks, exit=False, verbosity=2).result
    if checks.ON_GPU:
        print(f"This ran on {torch.cuda.get_device_name()}, with torch {torch.__version__}.")
    else:
        print("There is no CUDA device here. This ran on the CPU, and says nothing about a GPU.")
    sys.exit(not result.wasSuccessful())
