"""The examples in the docs run, on a tiny model."""

import re
import shlex
from pathlib import Path

import pytest

import specjax
from specjax.cli.main import build_parser
from specjax.engine.config import ENGINE_OPTIONS
from specjax.engine.inputs.options import OPTION_NAMES
from tests.support.parse import noise, write_parse

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_python_examples_run(name, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in blocks(name, "python"):
        exec(re.sub(r'"HuggingFaceTB/[\w.-]+"', lambda _: repr(str(tiny)), code), {})


@pytest.mark.long
def test_the_example_with_images_runs(tmp_path, monkeypatch, capsys):
    """It is fenced as `py`, since it needs a model that reads images."""
    assert [name for name in PAGES if blocks(name, "py")] == ["mtp.md"]
    model = write_parse(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    for code in blocks("mtp.md", "py"):
        for name in re.findall(r'"(\w+\.(?:png|jpg))"', code):
            noise(100, 37).save(name)
        exec(re.sub(r'"nvidia/[\w.-]+"', lambda _: repr(str(model)), code), {"specjax": specjax})
    assert capsys.readouterr().out


def test_commands_parse():
    shell = "".join(code for name in PAGES for code in blocks(name, "sh"))
    commands = re.findall(r"(?:^|bin/|srun )specjax (.*)", shell, re.MULTILINE)
    assert commands
    for command in commands:
        build_parser().parse_args(shlex.split(command))


def test_every_option_is_documented():
    text = PAGES["usage.md"].read_text("utf-8")
    assert [n for n in (*ENGINE_OPTIONS, *OPTION_NAMES) if not re.search(f"`{n}[`=]", text)] == []


def anchors(page):
    """Those that GitHub makes of the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                assert anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_ci_runs_the_readmes_test_command():
    (command,) = (code.strip() for code in blocks("README.md", "sh") if "pytest" in code)
    assert command in (ROOT / ".ci/run").read_text()
