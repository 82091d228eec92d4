"""Whatever the manual points to exists."""

import re

from helpers.manual import DOCS, PAGES, prose
from helpers.paths import ROOT

SOURCES = [
    path
    for folder in ("src", "python", "examples", "benches", "bin", "tests")
    for path in (ROOT / folder).rglob("*")
    if path.suffix in (".rs", ".py")
]
# What the internals' pages quote from Rust, Python and other libraries.
FOREIGN_NAMES = {"ConcatDataset", "datasets", "torch.randn_like", "forkserver", "spawn", "unsafe"}


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def quoted_in_the_internals(pattern):
    text = "".join(map(prose, (DOCS / "internals").glob("*.md")))
    return {quoted for quoted in re.findall(r"`([^`]+)`", text) if re.fullmatch(pattern, quoted)}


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
    mentioned = {page for path in SOURCES for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert mentioned
    assert not [page for page in mentioned if not (ROOT / page).exists()]


def test_the_paths_in_the_internals_exist():
    paths = quoted_in_the_internals(r"[\w.]+/[\w./]+")
    assert paths
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_source_map_has_every_room():
    rooms = [
        path for folder in ("src", "python/src", "python/ringfeed") for path in (ROOT / folder).iterdir()
    ]
    rooms = [room for room in rooms if (room / "mod.rs").exists() or (room / "__init__.py").exists()]
    assert {str(room.relative_to(ROOT)) for room in rooms} <= quoted_in_the_internals(r"[\w/]+")


def test_the_names_in_the_internals_are_defined():
    """Each part of a name such as `WorkerGroup::submit` is defined or implemented in the same file."""
    definition = re.compile(r"\b(?:fn|struct|enum|trait|impl|mod|class|def)(?:<[^>]*>)? (\w+)")
    product = [path for path in SOURCES if path.relative_to(ROOT).parts[0] in ("src", "python")]
    files = [set(definition.findall(path.read_text())) for path in product]
    names = quoted_in_the_internals(r"\w+((::|\.)\w+)*") - FOREIGN_NAMES
    parts = {name: set(re.findall(r"\w+", name.removeprefix("ringfeed."))) for name in names}
    assert names
    assert not [name for name in names if not any(parts[name] <= defined for defined in files)]
