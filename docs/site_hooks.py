"""MkDocs hooks that add the repository's top-level pages and a page of docstrings to the site."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import studykit

_ROOT = Path(__file__).parent.parent
_TOP_LEVEL_PAGES = {"index.md": "README.md", "CONTRIBUTING.md": "CONTRIBUTING.md", "CHANGELOG.md": "CHANGELOG.md"}
_LINK_OUTSIDE_SITE = re.compile(r"\[([^\]]*)\]\((?:\.\./)?(?:notebooks|data)/[^)]*\)")
_DIRECTORY_PREFIX = re.compile(r'(?:(?<=\]\()|(?<=src="))(?:docs|\.\.)/')


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Return `files` with the top-level pages and the page of docstrings added."""
    for site_path, name in _TOP_LEVEL_PAGES.items():
        files.append(File.generated(config, site_path, content=(_ROOT / name).read_text(encoding="utf-8")))
    directives = [f"::: studykit.{name}" for name in studykit.__all__]
    content = "\n\n".join(["# Signatures and docstrings", "## studykit", *directives])
    files.append(File.generated(config, "docstrings.md", content=content))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Return `markdown` with its links adapted to the site, which has one directory and no notebooks or data."""
    return _DIRECTORY_PREFIX.sub("", _LINK_OUTSIDE_SITE.sub(r"\1", markdown))
