"""The docs' Python samples run, and their links lead somewhere, and the two READMEs agree."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ascmm

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
READMES = "README.md", "README.zh.md"


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    shutil.copytree(ROOT / "examples", folder / "examples")
    (folder / "shapes.yaml").write_text("[16x6144x4096]")
    ascmm.tune(folder / "shapes.yaml", folder / "tuned.db", backend="sim", trials=2, jobs=1)
    return folder


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_the_samples_run(page, tuned, tmp_path):
    shutil.copytree(tuned, tmp_path, dirs_exist_ok=True)
    (tmp_path / "samples.py").write_text("\n".join(samples(page)))  # PyAsc reads a kernel's source from its file
    result = subprocess.run([sys.executable, "samples.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def commands_that_need_no_file(page):
    return re.findall(r"^    (?:\$ )?ascmm (measure .*?)(?: +#.*)?$", page.read_text(), re.MULTILINE)


@pytest.mark.parametrize("command", [each for page in PAGES for each in commands_that_need_no_file(page)])
def test_the_commands_run(command, cli):
    cli(*shlex.split(command), check=True)


def links(page):
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readmes_have_the_same_commands():
    english, chinese = (re.findall(r"^    .*|`.*?`", (ROOT / name).read_text(), re.MULTILINE) for name in READMES)
    assert english and chinese == english


@pytest.mark.parametrize("name", READMES)
def test_a_readme_links_to_every_page(name):
    linked = {ROOT / path for path, _ in links(ROOT / name)}
    assert linked >= {ROOT / each for each in READMES if each != name} | set(ROOT.glob("docs/*.md"))
