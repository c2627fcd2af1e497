"""The docs stay true: their examples run on a tiny model, and the names that they cite exist."""

import ast
import dataclasses
import inspect
import re
import shlex
from pathlib import Path

import pytest

import specjax
import specjax_neuron
from specjax.cli.main import build_parser
from specjax.engine.config import ENGINE_OPTIONS
from specjax.engine.inputs.options import OPTION_NAMES
from specjax.engine.outputs.results import Stats, TokenLogprob
from specjax.models.registry import BUILT_IN
from tests.support.benchmarks import small_bandwidth_probe
from tests.support.parse import noise, write_parse
from tests.support.rules import few_trials

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
CHANGELOG = ROOT / "CHANGELOG.md"
# These methods of `Engine` serve specjax's own jobs and platforms.
INTERNAL_METHODS = {"with_core", "add_prepared", "prepare", "score_texts"}


def read(name):
    return PAGES[name].read_text("utf-8")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", read(name), re.DOTALL)


def prose(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def code_spans(text):
    return re.findall(r"`([^`]+)`", prose(text))


def unmentioned(names, text):
    words = set(re.findall(r"\w+", " ".join(code_spans(text))))
    return sorted(set(names) - words)


def section(name, heading):
    """The text from a second-level heading to the next."""
    _, rest = read(name).split(f"\n## {heading}\n")
    return rest.split("\n## ")[0]


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
@small_bandwidth_probe()
@few_trials()
def test_python_examples_run(name, tiny, tmp_path, monkeypatch, few_programs):
    """A page's examples share one namespace, so that they can share an engine and its programs."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for code in blocks(name, "python"):
        exec(re.sub(r'"HuggingFaceTB/[\w.-]+"', lambda _: repr(str(tiny)), code), namespace)


@pytest.mark.long
def test_the_example_with_images_runs(tmp_path, monkeypatch, capsys, few_programs):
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


def test_every_family_is_listed():
    assert unmentioned([family.stem for family in BUILT_IN], section("models.md", "Families")) == []


def test_every_option_is_documented():
    options = (*ENGINE_OPTIONS, *OPTION_NAMES)
    assert [name for name in options if not re.search(f"`{name}[`=]", read("usage.md"))] == []
    assert sorted(set(options) - set(code_spans(section("api.md", "Options")))) == []


def public_methods(cls):
    return [name for name in vars(cls) if not name.startswith("_") and name not in INTERNAL_METHODS]


def test_the_reference_has_every_export():
    assert unmentioned(specjax.__all__, read("api.md")) == []
    for module in (
        specjax.drafters,
        specjax.models,
        specjax.rules,
        specjax.testing,
        specjax_neuron,
    ):
        assert unmentioned(module.__all__, section("api.md", module.__name__)) == []


def test_the_reference_has_every_method_and_field():
    for heading, cls in (("Engine", specjax.Engine), ("specjax_neuron", specjax_neuron.Batch)):
        assert unmentioned(public_methods(cls), section("api.md", heading)) == []
    records = {"Result": (specjax.Result, Stats, TokenLogprob), "Piece": (specjax.Piece,)}
    for heading, classes in records.items():
        fields = [field.name for cls in classes for field in dataclasses.fields(cls)]
        assert unmentioned(fields, section("api.md", heading)) == []


@pytest.mark.parametrize("job", ["batch", "bench", "compile", "doctor", "extract", "train"])
def test_the_reference_has_every_argument_of_a_job(job):
    (row,) = (line for line in section("api.md", "Jobs").splitlines() if f"[`{job}(" in line)
    arguments = inspect.signature(getattr(specjax, job)).parameters.keys() - {"options"}
    assert unmentioned(arguments, row) == []


def test_cited_source_paths_exist():
    """Paths start at the repository's root, so a bare name of a source file fails too."""
    folders = "specjax|neuron|pallas_kernels|tests|scripts|examples|docs|\\.ci"
    in_a_folder = rf"(?<![\w/.-])(?:{folders})/[\w/.-]*"
    source_file = r"[\w/.-]+\.(?:py|h|cc)\b"
    cache_folders = {"specjax/xla", "specjax/readings", "specjax/seeds"}
    for name in PAGES:
        code = " ".join([*code_spans(read(name)), *blocks(name, "sh")])
        paths = set(re.findall(f"{in_a_folder}|{source_file}", code)) - cache_folders
        assert [path for path in paths if not (ROOT / path).exists()] == [], name


def functions_in(path):
    """Their names. Those of methods are written as `Class.method`."""
    names = set()
    for node in ast.parse((ROOT / path).read_text("utf-8")).body:
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.ClassDef):
            methods = (each for each in node.body if isinstance(each, ast.FunctionDef))
            names.update(f"{node.name}.{method.name}" for method in methods)
    return names


def test_the_path_of_a_request_names_real_functions():
    table = section("architecture.md", "The path of a request")
    rows = re.findall(r"^\| \d+ \|(.*?)\|(.*?)\|", table, re.MULTILINE)
    assert rows
    for functions, files in rows:
        defined = set().union(*map(functions_in, code_spans(files)))
        assert set(code_spans(functions)) <= defined


def anchors(page):
    """Those that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in (*PAGES.values(), CHANGELOG, *ROOT.glob("examples/*/README.md")):
        for path, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                assert anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_readme_lists_every_page():
    unlisted = [name for name in PAGES if f"(docs/{name})" not in read("README.md")]
    assert unlisted == ["README.md"]


def test_ci_runs_the_readmes_test_command():
    (command,) = (code.strip() for code in blocks("README.md", "sh") if "pytest" in code)
    assert command in (ROOT / ".ci/run").read_text()
