"""Print text and tables. A terminal gets ruled tables; a log gets plain lines."""

import io
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from autotune.report.findings import format_seconds
from autotune.report.time_breakdown import STAGE_HEADINGS, TimeBreakdown, entry_cells, lanes, largest_stages

_MAX_STAGES = 5  # rows for the loop, and as many for loading


def console(stderr: bool = False) -> Console:
    """Return a console that never reads users' text as markup, and does not wrap the lines of a log."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width, force_jupyter=False)


def print_table(out: Console, headings: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int]) -> None:
    """Print a table whose columns are right-aligned, except those numbered in `left`."""
    lines = box.SIMPLE_HEAD if out.is_terminal else None
    table = Table(box=lines, show_edge=False, pad_edge=False, padding=(0, 0 if lines else 1))
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="left" if number in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    out.print(table)


def print_stages(out: Console, breakdown: TimeBreakdown) -> None:
    """Print the table of where a batch's time goes."""
    rows = []
    for name, lane in lanes(breakdown).items():
        rows.append([name, format_seconds(sum(each.seconds for each in lane)), "", ""])
        cells = (entry_cells(entry, lane) for entry in largest_stages(lane, _MAX_STAGES))
        rows += [[f"  {stage}", *rest] for stage, *rest in cells]
    print_table(out, STAGE_HEADINGS, rows, [0, 3])


def print_indented(out: Console, text: str) -> None:
    out.print(Padding.indent(Text(text), 2) if out.is_terminal else f"  {text}")


def print_paragraph(out: Console, title: str, text: str) -> None:
    out.print(title, style="bold")
    print_indented(out, text)


def stage_lines(breakdown: TimeBreakdown) -> list[str]:
    """Return the same table as plain lines."""
    print_stages(
        Console(file=(text := io.StringIO()), width=10_000, force_terminal=False, force_jupyter=False), breakdown
    )
    return [line.rstrip() for line in text.getvalue().splitlines()]
