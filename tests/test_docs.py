"""The examples in the docs run, on a tiny model."""

import re
import shlex
from pathlib import Path

import pytest

from specjax.cli.main import build_parser
from specjax.engine.engine import ENGINE_OPTIONS
from specjax.engine.inputs.options import OPTION_NAMES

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


def test_commands_parse():
    shell = "".join(code for name in PAGES for code in blocks(name, "sh"))
    commands = re.findall(r"(?:^|bin/|srun )specjax (.*)", shell, re.MULTILINE)
    assert commands
    for command in commands:
        build_parser().parse_args(shlex.split(command))


def test_every_option_is_documented():
    text = PAGES["usage.md"].read_text("utf-8")
    assert [n for n in (*ENGINE_OPTIONS, *OPTION_NAMES) if not re.search(f"`{n}[`=]", text)] == []


def test_links_lead_somewhere():
    for page in PAGES.values():
        for target in re.findall(r"\]\(([\w/.-]+)[#)]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_ci_runs_the_readmes_test_command():
    (command,) = (code.strip() for code in blocks("README.md", "sh") if "pytest" in code)
    assert command in (ROOT / ".ci/run").read_text()
