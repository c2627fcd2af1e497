"""A benchmark's table: as text for a terminal, in Markdown and in LaTeX."""

import itertools
import re
from typing import Any, NamedTuple

from specjax.jobs.bench.labels import short_shapes, shortened
from specjax.utils.text import escape_controls

Row = dict[str, Any]

_CELL_LABELS = ("shape", "acceptance", "temperature", "seed", "batch_size")
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # or the line break before it would take it for an argument
    "*": "{*}",
    "…": r"\ldots{}",
}


class Table(NamedTuple):
    title: str
    header: list[str]
    groups: list[list[list[str]]]  # each drafter's lines
    num_labels: int  # the columns before the figures
    notes: list[str]


def make_table(setup: Row, rows: list[Row], skipped: list[Row], brief: bool = False) -> Table:
    """Leaves out plain decoding's categories, and labels that are the same in every row.

    A `brief` table has only the figures that a paper would print.
    """
    rows = [row for row in rows if row["drafter"] != "none" or row["category"] == "all"]
    drafted = [row for row in rows if row["drafter"] != "none"] or rows
    trees = short_shapes(row["shape"] for row in rows)
    names = (*_CELL_LABELS, "category")
    varying = [name for name in names if len({row[name] for row in drafted}) > 1]

    figures = [_figures(row, setup) | ({} if brief else _details(row)) for row in rows]
    columns = [name for name in figures[0] if any(each[name] for each in figures)]
    lines = [
        [_one_line(row["label"]), *(_label(row, name, trees) for name in varying)]
        + [own[name] for name in columns]
        for row, own in zip(rows, figures, strict=True)
    ]
    fixed = [f"{name} {drafted[0][name]}" for name in _CELL_LABELS if name not in varying]
    bandwidth = f"{setup['bandwidth_bytes_per_second'] / 1e9:.1f} GB/s"
    return Table(
        title=_one_line(", ".join([setup["model"], setup["kernels"], bandwidth, *fixed])),
        header=["drafter", *varying, *columns],
        groups=[list(group) for _, group in itertools.groupby(lines, lambda line: line[0])],
        num_labels=1 + len(varying),
        notes=list(map(_one_line, _notes(setup, skipped, trees if "shape" in varying else {}))),
    )


def _label(row: Row, name: str, trees: dict[str, str]) -> str:
    if row["drafter"] == "none" and name in ("shape", "acceptance"):
        return "-"
    if name == "shape":
        return trees.get(row[name]) or row[name]
    text = _one_line(row[name])
    return shortened(text) if name == "category" else text


def _one_line(value: Any) -> str:
    return " ".join(escape_controls(str(value)).split())


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _with_interval(row: Row, name: str) -> str:
    low = row[f"{name}_ci_low"]
    if low is None or row["drafter"] == "none":
        return _number(row[name])
    return f"{row[name]:.2f} ({low:.2f}-{row[f'{name}_ci_high']:.2f})"


def _figures(row: Row, setup: Row) -> dict[str, str]:
    """A column that is empty in every row is left out."""
    price = ""
    if not row["lossless"]:
        price = "{mean_logprob:.3f} ({plain_mean_logprob:.3f})".format(**row)
    return {
        "tokens/s": f"{row['tokens_per_second']:.1f}",
        "speed-up (95%)": _with_interval(row, "speedup"),
        "leaderboard": _number(row["leaderboard_speedup"]) if setup["all_turns"] else "",
        "estimate": _number(row["estimated_speedup"]),
        "per round (95%)": _with_interval(row, "tokens_per_round"),
        "log-prob (plain)": price,
    }


def _details(row: Row) -> dict[str, str]:
    drafting = row["draft_seconds"]
    shares = [f"{100 * share:.0f}" for share in row["acceptance_by_depth"]]
    if len(shares) > 4:
        shares = [*shares[:4], "..."]
    return {
        "drafts": f"{row['drafts_per_round']:.1f}",
        "by depth, %": " ".join(shares) if shares else "-",
        "drafting": "-" if drafting is None else f"{drafting / row['decode_seconds']:.0%}",
        "bandwidth": f"{row['bandwidth_share']:.0%}",
        "same": f"{row['same_as_plain']}/{row['prompts']}",
        "compile, s": f"{row['compile_seconds']:.1f}" if row["category"] == "all" else "",
    }


def _notes(setup: Row, skipped: list[Row], trees: dict[str, str]) -> list[str]:
    notes = [f"{label.capitalize()} is {shape}." for shape, label in trees.items()]
    if setup["costs"]:
        notes.append(
            "The estimate is not measured: it is the speed-up that this acceptance would give with "
            f"the round costs of {setup['costs']}. Those are of greedy rounds under match, "
            "with one drafter of each kind."
        )
    batch_sizes: dict[tuple[str, str], list[int]] = {}
    for cell in skipped:
        labels = "{label}, {shape}, {acceptance}".format(**cell)
        batch_sizes.setdefault((labels, cell["reason"]), []).append(cell["batch_size"])
    for (labels, reason), sizes in batch_sizes.items():
        listed = ", ".join(map(str, dict.fromkeys(sizes)))
        notes.append(f"Skipped {labels}, batch size {listed}: {reason}")
    return notes


def as_text(table: Table) -> str:
    lines = [table.header, *itertools.chain(*table.groups)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return "\n".join([table.title, *padded, *table.notes])


def _named_once(group: list[list[str]]) -> list[list[str]]:
    first, *others = group
    return [first, *(["", *line[1:]] for line in others)]


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~#!]", r"\\\g<0>", text)

    def line_of(cells: list[str]) -> str:
        return f"| {' | '.join(map(escaped, cells))} |"

    num_figures = len(table.header) - table.num_labels
    rule = "|" + "---|" * table.num_labels + "--:|" * num_figures
    lines = [line_of(line) for group in table.groups for line in _named_once(group)]
    body = "\n".join([line_of(table.header), rule, *lines])
    return "\n\n".join([escaped(table.title), body, *map(escaped, table.notes)]) + "\n"


def as_latex(table: Table) -> str:
    """A tabular for the booktabs package. The title and the notes are comments."""

    def line_of(cells: list[str]) -> str:
        escaped = (cell.translate(str.maketrans(_LATEX_ESCAPES)) for cell in cells)
        return " & ".join(escaped) + r" \\"

    alignment = ("l" * table.num_labels).ljust(len(table.header), "r")
    lines = [f"% {text}" for text in (table.title, *table.notes)]
    lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", line_of(table.header)]
    for group in table.groups:
        lines += [r"\midrule", *map(line_of, _named_once(group))]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
