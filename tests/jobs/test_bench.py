import csv
import json

import pytest

import specjax
from specjax import SpecjaxError
from specjax.checkpoints.checkpoint import Checkpoint
from specjax.cli.main import main
from specjax.drafters.ngram import NgramDrafter
from specjax.jobs.bench import cells
from specjax.jobs.bench.grid import make_grid
from specjax.jobs.bench.identity import _identify_drafter
from tests.support.benchmarks import small_bandwidth_probe
from tests.support.passes import one_bucket, random_text

ODD = "=1+$x^$\x1b[2J"
PROMPTS = [
    {"prompt": random_text(9, seed), "category": c} for seed, c in enumerate(["a", ODD, "a"])
]
OPTIONS = {"max_new_tokens": 30, "ignore_eos": True}


@pytest.fixture(scope="module")
def benched(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    grid = {"num_speculative_tokens": 2, "temperatures": [0, 1], "seeds": [4, 4]}
    return folder, specjax.bench(
        tiny, PROMPTS, drafters=[tiny, "recycle"], output=folder, **grid, **OPTIONS
    )


@pytest.fixture(autouse=True)
def quick_probe():
    """`benched` is made before this, and so has the real one."""
    with small_bandwidth_probe():
        yield


def select(report, **labels):
    return [row for row in report.rows if labels.items() <= row.items()]


def test_the_figures_of_a_drafter_that_is_always_right(benched, tiny):
    rows = select(benched[1], drafter=str(tiny))
    assert [(row["category"], row["tokens"]) for row in rows] == [
        ("all", 90),
        ("a", 60),
        (ODD, 30),
    ] * 4
    for row in rows:
        assert (row["tokens_per_round"], row["drafts_per_round"]) == (3, 2)
        assert (row["acceptance_by_depth"], row["same_as_plain"]) == ([1, 1], row["prompts"])
        assert row["drafter_kind"] == "draft model"
    (plain, *_), first = select(benched[1], drafter="none"), rows[0]
    assert (plain["speedup"], plain["tokens_per_round"], plain["draft_seconds"]) == (1, 1, 0)
    assert first["speedup"] == pytest.approx(plain["decode_seconds"] / first["decode_seconds"])
    assert 0 < first["draft_seconds"] < first["decode_seconds"]
    assert first["compile_seconds"] > 0 == rows[-1]["compile_seconds"]


def test_what_a_drafter_learned_is_reset_between_cells(benched):
    first, again = select(benched[1], drafter="recycle", temperature=0, category="all")
    assert first["acceptance_by_depth"] == again["acceptance_by_depth"]
    assert first["tokens_per_round"] == pytest.approx(
        1 + sum(first["acceptance_by_depth"]), abs=0.04
    )
    assert first["tokens_per_round"] < 2


def test_the_files_and_the_table(benched):
    folder, report = benched
    saved = json.loads((folder / "bench.json").read_text())
    assert (saved["format_version"], saved["rows"]) == (2, report.rows)
    assert {"jax", "processor", "kernels", "bandwidth_bytes_per_second"} < saved["setup"].keys()
    with (folder / "bench.csv").open(encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert [float(row["speedup"]) for row in table] == [row["speedup"] for row in report.rows]
    assert (table[2]["category"], table[2]["jax"]) == (r"'=1+$x^$\x1b[2J", report.setup["jax"])
    assert [path.read_bytes()[1:4] for path in folder.glob("*.png")] == [b"PNG"] * 3
    assert "\x1b" not in str(report)


def test_earlier_results_are_not_overwritten(benched, tiny, no_compilation):
    with pytest.raises(SpecjaxError, match="already holds"):
        specjax.bench(tiny, PROMPTS, output=benched[0])


def test_a_folder_that_is_taken_meanwhile_loses_nothing(tiny, tmp_path, monkeypatch):
    def take_turns(*arguments, real=cells._take_turns):
        (tmp_path / "bench.json").write_text("theirs")
        real(*arguments)

    monkeypatch.setattr(cells, "_take_turns", take_turns)
    options = {"categories": "a", "drafters": None, "output": tmp_path}
    with pytest.warns(UserWarning, match="these go to"):
        specjax.bench(tiny, PROMPTS, **options, **OPTIONS)
    (ours,) = tmp_path.glob("*/bench.json")
    assert json.loads(ours.read_text())["rows"][0]["prompts"] == 2
    assert (tmp_path / "bench.json").read_text() == "theirs"


@pytest.mark.long
def test_no_answer_is_asked_twice_and_like_drafters_are_told_apart(tiny):
    drafters = [NgramDrafter(), NgramDrafter(prompt_lookup_max=3)]
    options = {"batch_sizes": 2, "num_speculative_tokens": 1, "platform": one_bucket("cpu")}
    report = specjax.bench(tiny, PROMPTS, drafters=drafters, **options, **OPTIONS)
    found = [(row["drafter"], row["prompts"]) for row in select(report, category="all")]
    assert found == [("none", 3), ("ngram #1", 3), ("ngram #2", 3)]


def test_an_interrupted_grid_keeps_its_finished_cells_and_resumes(tiny, tmp_path, monkeypatch):
    real, seeds = cells.CellRunner._answer_prompts, []

    def answer_prompts(self, contenders, condition):
        seeds.append(condition.seed)
        if len(seeds) == 2:
            raise KeyboardInterrupt
        real(self, contenders, condition)

    def saved():
        return json.loads((tmp_path / "bench.json").read_text())["rows"]

    monkeypatch.setattr(cells.CellRunner, "_answer_prompts", answer_prompts)
    options = {"drafters": None, "seeds": [1, 2], "output": tmp_path, **OPTIONS}
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="(?s)are done.*none"):
        specjax.bench(tiny, ["Hi"], **options)
    (first,) = saved()
    with (tmp_path / "unfinished.jsonl").open("a") as journal:
        journal.write('[[-1, 1], [{"cut off')
    with pytest.raises(SpecjaxError, match="unfinished grid with other prompts"):
        specjax.bench(tiny, ["Ho"], **options)
    assert saved() == [first]

    report = specjax.bench(tiny, ["Hi"], **options)
    assert seeds == [1, 2, 2]
    assert saved() == report.rows == [first, report.rows[1] | {"seed": 2}]
    assert len(report.prompt_rows) == 2
    assert not (tmp_path / "unfinished.jsonl").exists()


def test_a_drafters_settings_count_for_resuming(tiny):
    target = Checkpoint(tiny)
    found = [_identify_drafter(NgramDrafter(prompt_lookup_max=n), target) for n in (3, 3, 4)]
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 1}, r"temperatures=\[...\]"),
        ({"batch_size": 2}, "Did you mean 'batch_sizes'"),
        ({"temperatures": [0, -1]}, "temperature must"),
        ({"batch_sizes": []}, "is empty"),
        ({"seeds": range(10**5)}, "limit is 10000"),
        ({"trees": [(0,), (1,)], "acceptances": "block"}, "chains only"),
        ({"drafters": ["ngram", "typo"]}, "'typo' is not a folder"),
        ({"prompts": ["fine", ""]}, r"prompts\[1\].*empty"),
        ({"prompts": [specjax.Request("Hi")]}, "Give its prompt alone"),
        ({"categories": "edit"}, "categories must be .*'other'"),
        ({"prompts": "absent.jsonl"}, "cannot be read"),
    ],
    ids=str,
)
def test_bad_input_is_refused_before_anything_runs(tiny, no_compilation, options, message):
    with pytest.raises(SpecjaxError, match=message):
        specjax.bench(tiny, **{"prompts": ["Hi"], **options})


@pytest.mark.long
def test_the_command_fills_its_batches(tiny, tmp_path, capsys, command_line, few_programs):
    (tmp_path / "prompts.txt").write_text("a\nb\nc\nd\ne\nf\n")
    flags = (
        "--drafter ngram+recycle --tree dynamic:3:2 --batch-sizes 4 --limit 3 --max-new-tokens 9"
    )
    paths = ["--model", str(tiny), "--prompts", str(tmp_path / "prompts.txt")]
    assert main(["bench", *paths, *flags.split()]) == 0
    title, _, plain, joined = capsys.readouterr().out.splitlines()
    assert "shape dynamic:3:2" in title
    assert [(line.split()[0], line.split()[-2]) for line in (plain, joined)] == [
        ("none", "4/4"),
        ("ngram+recycle", "4/4"),
    ]


def test_drafter_options_are_an_axis_of_the_command(monkeypatch, command_line):
    given = {}
    monkeypatch.setattr("specjax.cli.bench.bench", lambda model, **options: given.update(options))
    flags = '--drafters ngram ngram+recycle --drafter-options {} {"prompt_lookup_min":3}'
    assert main(["bench", *flags.split()]) == 0
    longer = "Draft('ngram', prompt_lookup_min=3)"
    assert list(map(str, given["drafters"])) == [
        "ngram",
        longer,
        "['ngram', 'recycle']",
        f"[{longer}, 'recycle']",
    ]


def test_the_policy_can_be_timed_beside_fixed_shapes():
    axes = {"drafters": "recycle", "num_speculative_tokens": None, "acceptances": "match"}
    axes |= {"temperatures": 0, "seeds": 0, "batch_sizes": 1, "trees": ["auto", "dynamic:3"]}
    assert [each.tree for each in make_grid(axes).draftings] == [None, "dynamic:3"]
