"""`make demo`."""

import re
import subprocess
import sys
from pathlib import Path


def test_the_demo_is_killed_mid_epoch_and_ends_like_an_unbroken_run():
    demo = Path(__file__).parents[2] / "examples" / "digits.py"
    output = subprocess.run([sys.executable, demo], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "Resumed exactly" in output
    assert re.search(r"Going on after step 1[56]0 ", output)
    unbroken, resumed = re.findall(r"Loss by epoch: (.*)", output)
    assert resumed == unbroken
    assert "bit for bit: 6 of 6" in output
