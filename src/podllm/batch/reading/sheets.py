"""Excel workbooks, which need the extra `datasets`."""

import csv
import datetime
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from podllm.batch.reading.columns import listed
from podllm.errors import InvalidRequest


def sheet_lines(path: Path, name: str | None) -> Iterator[str]:
    """Yield a sheet's rows as lines of CSV, so that its header is found as in any table."""
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise InvalidRequest(f"Reading {path} needs openpyxl: install podllm[datasets].") from None

    warnings.filterwarnings("ignore", module="openpyxl")  # They are about styles.
    with path.open("rb") as file:
        try:
            sheets = {}
            for sheet in load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs record too few rows.
                if any(cell is not None for row in sheet.values for cell in row):
                    sheets[sheet.title] = sheet
            if name not in sheets and (name or len(sheets) > 1):
                choice = "Choose one with --subset."
                raise InvalidRequest(f"{path} has the sheets {listed(sheets)}. {choice}")
            for sheet in [sheets[name]] if name else sheets.values():
                for row in _calculated_rows(path, sheet):
                    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(
                        map(_text, row)
                    )
                    yield line.getvalue()
        except InvalidRequest:
            raise
        except Exception as error:  # A damaged workbook raises what its zip or XML parser does.
            raise InvalidRequest(f"{path} cannot be read as a workbook: {error}") from None


def _calculated_rows(path: Path, sheet: Any) -> Iterator[list[Any]]:
    """Yield a sheet's values, and refuse a formula that has no saved result.

    A library that writes a workbook calculates nothing. It saves no result, or saves 0 and marks
    the workbook to be calculated as it is opened.
    """
    from openpyxl import load_workbook

    with path.open("rb") as file:
        archive = ZipFile(file)
        parts = [archive.read(name) for name in archive.namelist() if "workbook" in name]
        is_marked = any(b'fullCalcOnLoad="1"' in part for part in parts)
        formulas = load_workbook(file, read_only=True)[sheet.title]
        formulas.reset_dimensions()
        for row, written in zip(sheet.rows, formulas.rows, strict=True):
            for cell, formula in zip(row, written, strict=True):
                is_missing = cell.value is None or (cell.value == 0 and is_marked)
                if formula.data_type == "f" and cell.data_type == "n" and is_missing:
                    raise InvalidRequest(
                        f"{path}, cell {cell.coordinate}: the formula has no saved result. "
                        "Recalculate the workbook in a spreadsheet program, and save it. If the "
                        "cell is a text that begins with =, write the table as CSV."
                    )
            yield [cell.value for cell in row]


def _text(cell: Any) -> str:
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return "" if cell is None else str(cell)
