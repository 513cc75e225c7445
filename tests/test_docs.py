"""The manual's links and names."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import seqshard

ROOT = Path(__file__).parents[1]
FOLDERS = ("docs", "examples", "recipes", "scripts", "seqshard", "tests")
PAGES = [*ROOT.glob("*.md"), *(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def relative_links(text):
    links = re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"(`+).+?\1", "", text, flags=re.DOTALL))
    return [link for link in map(urlsplit, links) if not link.scheme]


def anchors(page):
    """As GitHub makes them, which numbers a heading that comes again."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\([^)]*\)", "", prose(page)), re.MULTILINE)
    names = Counter(re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{number}" if number else name for name, count in names.items() for number in range(count)}


def resolves(page, link):
    target = page.parent / unquote(link.path) if link.path else page
    return target.exists() and (not link.fragment or (target.suffix == ".md" and link.fragment in anchors(target)))


def test_every_relative_link_and_anchor_resolves():
    links = [(page, link) for page in PAGES for link in relative_links(prose(page))]
    assert links
    assert [f"{page.relative_to(ROOT)}: {link.geturl()}" for page, link in links if not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    manual = prose(ROOT / "README.md").partition("\n## Manual\n")[2]
    rows = "\n".join(line for line in manual.splitlines() if line.startswith("|"))
    listed = {ROOT / link.path for link in relative_links(rows)}
    assert sorted(set((ROOT / "docs").rglob("*.md")) - listed) == []


def test_the_errors_that_the_api_lists_are_those_that_seqshard_offers():
    listed = re.findall(r"^\| `(\w+Error)`", prose(ROOT / "docs/api.md"), re.MULTILINE)
    assert sorted(listed) == sorted(name for name in seqshard.__all__ if name.endswith("Error"))
