"""MkDocs hooks. They add what only the site needs, so that the pages also read well as plain Markdown."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from mkdocs.utils import get_relative_url

DOCS = Path(__file__).parent.resolve()
ROOT = DOCS.parent
LINK_UPWARDS = re.compile(r"(?<=\]\()\.\./[^)#]+")
TABLE = re.compile(r"(?m)(?:^\|.*\n)+")
NAME_IN_FIRST_COLUMN = re.compile(r"(?m)^\| `(.*?)`")


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Each table of the reference is followed by the docstrings of its names."""

    def with_docstrings(table: re.Match[str]) -> str:
        return table[0] + "".join(f"\n::: resumable.{name}\n" for name in NAME_IN_FIRST_COLUMN.findall(table[0]))

    return TABLE.sub(with_docstrings, markdown) if page.file.src_uri == "reference.md" else markdown


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """A file of the repository that the manual links to, such as an example, becomes a page."""
    for page in files.documentation_pages():
        text = page.content_string
        for link in set(LINK_UPWARDS.findall(text)):
            target = ((DOCS / page.src_uri).parent / link).resolve()
            if target.is_relative_to(DOCS) or not target.is_file():  # MkDocs reports a broken link itself.
                continue
            uri = f"repository/{target.relative_to(ROOT).as_posix().removesuffix('.md')}.md"
            if files.get_file_from_path(uri) is None:
                files.append(File.generated(config, uri, content=_as_page(target)))
            text = text.replace(f"]({link}", f"]({get_relative_url(uri, page.src_uri)}")
        page.content_string = text
    return files


def _as_page(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text.replace("](docs/", "](../")
    unsearched = "---\nsearch:\n  exclude: true\n---\n"
    return f"{unsearched}# `{path.relative_to(ROOT).as_posix()}`\n\n````{path.suffix[1:]}\n{text}````\n"
