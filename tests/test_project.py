"""What a newcomer installs and reads."""

import configparser
import re
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def requirements(text):
    return [Requirement(line) for line in text.splitlines() if line and not line.startswith("#")]


def test_what_the_tests_need_is_pinned_within_its_bounds():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    needed = requirements(setup["options"]["install_requires"] + setup["options.extras_require"]["test"])
    pins = {
        canonicalize_name(pin.name): str(pin.specifier).removeprefix("==")
        for pin in requirements((ROOT / "constraints.txt").read_text())
    }
    assert [str(x) for x in needed if pins[canonicalize_name(x.name)] not in x.specifier] == []
    assert "9" not in next(x for x in needed if x.name == "tensorflow").specifier


def test_the_workflow_runs_what_ci_does():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1].removeprefix("exec ")
    assert f"run: {command}\n" in (ROOT / ".github/workflows/test.yml").read_text()


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
