"""Whatever the manual points to exists."""

import re

from helpers.manual import PAGES, prose
from helpers.paths import ROOT


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def sources():
    folders = [ROOT / name for name in ("src", "python", "examples", "benches", "bin", "tests")]
    return [path for folder in folders for path in folder.rglob("*") if path.suffix in (".rs", ".py")]


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_every_page_is_linked_from_another():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    assert set(PAGES) - linked <= {ROOT / "README.md"}


def test_the_pages_that_the_source_mentions_exist():
    mentioned = {page for path in sources() for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert mentioned
    assert not [page for page in mentioned if not (ROOT / page).exists()]
