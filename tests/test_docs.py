import re
from itertools import accumulate
from pathlib import Path

import pytest

from epp.config.loading import parse_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(example, id=f"{page.name}-{number}")
    for page in PAGES
    for number, example in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
    if re.search("^pools:", example, re.MULTILINE)
]


def anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_configuration_in_the_docs_is_valid(example):
    assert parse_config(example.encode(), "example", ROOT).pools


def test_each_step_of_going_to_production_leaves_a_valid_configuration():
    page = (ROOT / "docs/production.md").read_text()
    steps = re.findall(r"cat >>? epp\.yaml <<'END'\n(.*?)^END", page, re.DOTALL | re.MULTILINE)
    configs = [parse_config(text.encode(), "epp.yaml", ROOT) for text in accumulate(steps)]
    assert configs[-1].api_keys_file
    assert configs[-1].tenants


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
