"""What `bench` gives a paper: intervals, prices, turns, estimates, tables and plots."""

import csv
import json

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.special import log_softmax

import specjax
from specjax import Draft, SpecjaxError
from specjax.data.workloads import read_workload
from specjax.engine.outputs.results import Result, Stats
from specjax.jobs.bench import cells, plots
from specjax.jobs.bench.figures import Answer, summarise
from specjax.jobs.bench.labels import short_label
from specjax.jobs.bench.profiler import Tally
from specjax.jobs.bench.workload import in_leaderboard_groups
from tests.support.benchmarks import small_bandwidth_probe
from tests.support.drafters import Fills
from tests.support.equations import TargetEquations
from tests.support.passes import one_bucket

ROWS = [{"turns": ["Hi", "And?"], "category": "a_b"}, {"turns": ["Yo"], "category": "<i>|%"}]
OPTIONS = {"max_new_tokens": 6, "ignore_eos": True}


def write_costs(path, rehearsal=False):
    costs = {"plain": 10.0, "draft model, chain:2": 15.0, "draft model, dynamic:3": "FAILED"}
    part = {
        "machine": {"device": "Big chip", "kernels": "fast", "rehearsal": rehearsal},
        "figures": {"Model": {"plain": "tiny"}, "A round, ms": costs},
    }
    path.write_text(json.dumps({"machine": None, "parts": {"rounds": part}}))
    return path


@pytest.fixture(scope="module")
def ablation(tiny, tmp_path_factory):
    """The report, its folder, and the answers of each drafter, shape and rule."""
    folder, real, answers = tmp_path_factory.mktemp("ablation"), cells.CellRunner._rows, {}

    def rows(self, own, *others):
        answers[own.drafting.label, own.drafting.rule_name] = own.answers
        return real(self, own, *others)

    grid = {"drafters": tiny, "num_speculative_tokens": 2, "temperatures": 1}
    with pytest.MonkeyPatch.context() as patch, small_bandwidth_probe():
        patch.setattr(cells.CellRunner, "_rows", rows)
        report = specjax.bench(
            tiny,
            ROWS,
            acceptances=["match", "examples.typical:Typical"],
            all_turns=True,
            costs=write_costs(folder / "costs.json"),
            output=folder,
            platform=one_bucket("cpu"),
            **grid | OPTIONS,
        )
    return (
        report,
        folder,
        {rule if label != "none" else label: a for (label, rule), a in answers.items()},
    )


def totals(report):
    return [row for row in report.rows if row["category"] == "all"]


@pytest.mark.long
def test_each_engine_continues_its_own_conversation(ablation, plain):
    report, _, answers = ablation
    assert [row["tokens"] for row in totals(report)] == [18] * 3
    assert [row["same_as_plain"] for row in totals(report)] == [2, 2, 0]
    for (first, second), (only,) in ((each.results for each in own) for own in answers.values()):
        chat = [("user", "Hi"), ("assistant", first.text), ("user", "And?")]
        messages = [{"role": role, "content": content} for role, content in chat]
        assert (
            second.prompt_token_ids == plain.generate(messages, max_new_tokens=0).prompt_token_ids
        )
        assert len({first.seed, second.seed, only.seed}) == 3


@pytest.mark.long
def test_a_lossy_rule_has_a_price(ablation, tiny):
    report, _, answers = ablation

    def mean_logprob(own):
        values = []
        for result in (result for answer in own for result in answer.results):
            logits = TargetEquations(tiny).logits(result.prompt_token_ids + result.token_ids)[-7:-1]
            values += list(log_softmax(logits, axis=-1)[np.arange(6), result.token_ids])
        return np.mean(values)

    *lossless, lossy = totals(report)
    assert [row["mean_logprob"] for row in lossless] == [None, None]
    assert lossy["mean_logprob"] == pytest.approx(mean_logprob(answers["Typical"]), abs=1e-3)
    assert lossy["plain_mean_logprob"] == pytest.approx(mean_logprob(answers["none"]), abs=1e-3)
    assert "{mean_logprob:.3f} ({plain_mean_logprob:.3f})".format(**lossy) in str(report)


@pytest.mark.long
def test_an_estimate_is_acceptance_here_over_cost_there(ablation):
    report, folder, _ = ablation
    assert [row["estimated_speedup"] for row in totals(report)[:2]] == [1, 3 * 10 / 15]
    for text in (str(report), *((folder / name).read_text() for name in ("table.md", "table.tex"))):
        assert "estimate is not measured" in text
        assert "tiny on Big chip" in text


@pytest.mark.long
def test_each_prompt_has_a_row_and_labels_stay_text(ablation):
    _, folder, _ = ablation
    with (folder / "prompts.csv").open(encoding="utf-8-sig") as file:
        found = [(row["prompt"], row["turns"], row["tokens"]) for row in csv.DictReader(file)]
    assert found == [("prompts[0]", "2", "12"), ("prompts[1]", "1", "6")] * 3
    markdown, latex = ((folder / name).read_text() for name in ("table.md", "table.tex"))
    assert r"| a\_b |" in markdown
    assert r"| \<i\>\|% |" in markdown
    assert r"& \textless{}i\textgreater{}\textbar{}\% &" in latex
    assert len({line.count(" & ") for line in latex.splitlines() if line.endswith(r"\\")}) == 1


def test_costs_that_mean_nothing_are_refused(tiny, tmp_path, no_compilation):
    with pytest.raises(SpecjaxError, match="rehearsal"):
        specjax.bench(tiny, costs=write_costs(tmp_path / "costs.json", rehearsal=True))
    with pytest.raises(SpecjaxError, match="no costs of rounds"):
        specjax.bench(tiny, costs=tiny / "config.json")


@pytest.mark.long
@small_bandwidth_probe()
def test_a_cell_that_cannot_run_is_skipped_with_its_reason(tiny, few_programs):
    shallow = Fills()
    shallow.max_depth = 1
    grid = {
        "num_speculative_tokens": [1, 2],
        "trees": "dynamic:2",
        "acceptances": ["match", "block"],
    }
    with pytest.warns(UserWarning, match="left out"):
        report = specjax.bench(tiny, ["Hi"], drafters=shallow, **grid, **OPTIONS)
    assert [row["shape"] for row in report.rows] == ["chain:0", "chain:1", "chain:1"]
    reasons = ["at most 1 token", "static shapes only", "at most 1 token", "chains only"]
    for cell, reason in zip(report.skipped, reasons, strict=True):
        assert reason in cell["reason"]
        assert reason in str(report)


def answer(tokens, rounds, seconds, prefill=0.0):
    counted = Stats(rounds=rounds, prefill_seconds=prefill)
    return Answer([Result("", [0] * tokens, [], "length", None, 0, counted)], [Tally(seconds)])


def test_the_intervals_are_scipys():
    random = np.random.default_rng(0)
    rounds, seconds, plain_seconds = random.integers(20, 90, 30), *random.uniform(1, 3, (2, 30))
    own = [answer(100, int(n), s) for n, s in zip(rounds, seconds, strict=True)]
    row = summarise(own, [answer(100, 100, s) for s in plain_seconds], bandwidth=1)
    for name, pair in (
        ("speedup", (plain_seconds, seconds)),
        ("tokens_per_round", (np.full(30, 100), rounds)),
    ):
        theirs = stats.bootstrap(
            pair, lambda a, b: a.sum() / b.sum(), paired=True, method="percentile", rng=random
        )
        ours = row[f"{name}_ci_low"], row[f"{name}_ci_high"]
        assert ours == pytest.approx(tuple(theirs.confidence_interval), rel=0.015)


def test_the_leaderboard_averages_rates_with_prefill():
    own, plain = (
        [answer(10, 5, 1, 1), answer(90, 9, 2, 1)],
        [answer(10, 10, 4, 1), answer(90, 90, 8, 1)],
    )
    assert summarise(own, plain, 1)["leaderboard_speedup"] == pytest.approx((5 + 30) / (2 + 10))


def test_only_spec_bench_is_regrouped():
    def groups(*names):
        tasks = read_workload([{"prompt": "Hi", "category": name} for name in names])
        return [task.category for task in in_leaderboard_groups(tasks)]

    others = ["translation", "summarization", "qa", "math_reasoning", "rag"]
    assert groups("writing", "math", *others) == ["mt_bench", "mt_bench", *others]
    assert groups("writing", "qa") == ["writing", "qa"]


def test_labels_are_short():
    drafters = [
        "runs/a/eagle/",
        "pkg.medusa:Medusa@runs/b",
        ["org/x", Draft("ngram", prompt_lookup_max=3)],
    ]
    assert list(map(short_label, drafters)) == ["eagle", "Medusa", "x+ngram (prompt_lookup_max=3)"]


def test_a_plot_has_a_colour_for_each_drafter_and_panels_for_the_rest(tmp_path, monkeypatch):
    figures = {}
    monkeypatch.setattr(
        Figure, "savefig", lambda self, path, **_: figures.update({path.name: self})
    )
    rows = [
        {"drafter": label, "label": label, "shape": f"dynamic:{nodes}", "nodes": nodes}
        | {"temperature": temperature, "batch_size": 1, "acceptance": "match", "category": "all"}
        | {"speedup": nodes + temperature + seed, "speedup_ci_low": None, "speedup_ci_high": None}
        | {"acceptance_by_depth": [0.5]}
        for label in "ab"
        for nodes in (7, 3)
        for temperature in (0, 1)
        for seed in (0, 1)
    ]
    plots.save_plots(rows, tmp_path)
    assert figures.keys() == set(plots.FILES) - {"speedup-by-batch-size.png"}
    figure = figures["speedup-by-tree-size.png"]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["a", "b"]
    assert [axes.get_title() for axes in figure.axes] == ["temperature 0", "temperature 1"]
    colours = [[line.get_color() for line in axes.lines[:2]] for axes in figure.axes]
    assert colours[0] == colours[1] != colours[0][::-1]
    assert figure.axes[1].lines[0].get_xydata().tolist() == [[3, 4.5], [7, 8.5]]

    wide, deep = "[(0,), (1,)]", "[(0,), (0, 0)]"
    trees = [rows[0] | {"shape": s, "nodes": 2, "speedup": x} for s, x in ((wide, 1), (deep, 2))]
    plots.save_plots(trees, tmp_path)
    (axes,) = figures["speedup-by-tree-size.png"].axes
    assert [(text.get_text(), text.xy) for text in axes.texts] == [
        ("tree 1", (2, 1)),
        ("tree 2", (2, 2)),
    ]
