"""The examples in the pages on migration and the command line, run as they are printed."""

import re
from pathlib import Path

import pytest

from resumable import Run

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(f"(?s)```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"))


def test_the_migration_examples_run(cli):
    exec("\n".join(examples("migration.md", "python")), {})
    assert cli("verify", "ckpt.safetensors").status == 0


def test_the_commands_run(cli, trained):
    pytest.importorskip("matplotlib")
    trained.save("ckpt.safetensors")
    calls = examples("command-line.md", "bash")[0].splitlines()
    assert [cli(*call.split()[1:]).status for call in calls] == [0] * 7


def test_every_command_that_a_page_names_is_one(cli):
    pages = [DOCS.parent / "README.md", *DOCS.rglob("*.md")]
    named = {it for page in pages for it in re.findall(r"(?m)(?:^|`)resumable ([a-z]+) ", page.read_text("utf-8"))}
    assert named and named <= set(re.findall(r"(?m)^    (\w+) ", cli("--help").out))


def test_the_commands_of_getting_started_run(cli, trained):
    with Run("runs/first", trained) as run:
        run.save()
    calls = examples("getting-started.md", "bash")[-1].splitlines()
    assert [cli(*call.split()[1:]).status for call in calls] == [0, 0]
