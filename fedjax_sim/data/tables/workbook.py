"""Excel's and LibreOffice's workbooks, through calamine. Each sheet is read as its CSV would be."""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.data.files import check_size, reading
from fedjax_sim.data.tables import rows
from fedjax_sim.data.tables.table import Table

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_tables(file: Path, expected: rows.Expected, sheets: Sequence[str] = ()) -> list[Table]:
    """Reads the named `sheets`, or else the visible ones with most of the expected names."""
    grids, hidden = _read_sheets(file)
    for name in sheets:
        check_choice(f"sheet of {file}", name, list(grids))
    tops = {name: _top_lines(grid) for name, grid in grids.items()}
    filled = [name for name, top in tops.items() if any(any(line.cells) for line in top)]
    if not (visible := [name for name in filled if name not in hidden]) and not sheets:
        raise UsageError(f"{file} is empty.")
    found = {name: max(expected.count_in(line.cells) for line in tops[name]) for name in visible}
    chosen = list(dict.fromkeys(sheets)) or [n for n in found if found[n] == max(found.values())]
    tables = [_table(file, name, grids[name], tops[name], expected) for name in chosen]
    if not sheets and (unread := [name for name in filled if name not in chosen]):
        note = f"Not read, unless --sheets lists them: {', '.join(unread[:10])} of {file.name}."
        tables[0] = replace(tables[0], notes=(*tables[0].notes, note))
    return tables if len(tables) > 1 else [replace(tables[0], sheet=None)]


def _read_sheets(file: Path) -> tuple[dict[str, list[list[Any]]], set[str]]:
    """The cells of each sheet by its name, and the names of the hidden sheets."""
    import python_calamine as calamine

    with reading(file, calamine.CalamineError, ValueError, OverflowError, RuntimeError):
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                check_size(file, sum(member.file_size for member in archive.infolist()))
        with calamine.CalamineWorkbook.from_path(file) as book:
            sheets = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
            grids = {
                sheet.name: book.get_sheet_by_name(sheet.name).to_python(skip_empty_area=False)
                for sheet in sheets
            }
    return grids, {s.name for s in sheets if s.visible != calamine.SheetVisibleEnum.Visible}


def _top_lines(grid: list[list[Any]]) -> list[rows.Line]:
    lines = []
    for position, row in enumerate(grid[: rows.MAX_HEADER_LINE]):
        lines.append(rows.Line(position, [_text(cell).strip() for cell in row]))
    return lines


def _table(
    file: Path, sheet: str, grid: list[list[Any]], top: list[rows.Line], expected: rows.Expected
) -> Table:
    origin = f"{file}, sheet {sheet!r}"
    header = rows.find_header(origin, top, expected)
    start, first = header.first_row, header.line.position
    numbered = enumerate((list(map(_text, row)) for row in grid[start:]), start + 1)
    table = rows.to_table(origin, f"{sheet} of {file.name}", numbered, header, expected.names[0])
    assert table.lines is not None
    kept = [grid[line - 1] for line in table.lines.tolist()]
    typed = {
        name: np.array([isinstance(row[index], float) for row in kept], bool)
        for index, name in enumerate(header.names)
        if name
    }
    notes = table.notes
    if any(sum(map(bool, line.cells)) > 1 for line in top[:first]):
        notes += (f"Left out what stands above row {first + 1} of {sheet} of {file.name}.",)
    # A number that was typed as text has the marks of its author's language, as beside semicolons.
    return replace(table, stored_as_numbers=typed, semicolons=True, sheet=sheet, notes=notes)


def _text(cell: Any) -> str:
    """A cell as text. A date is in ISO's form, and calamine gives "" for an error such as #REF!."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
