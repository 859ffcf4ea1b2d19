"""Excel workbooks, which need the extra `datasets`."""

import csv
import datetime
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
                for row in sheet.values:
                    csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(
                        map(_text, row)
                    )
                    yield line.getvalue()
        except InvalidRequest:
            raise
        except Exception as error:  # A damaged workbook raises what its zip or XML parser does.
            raise InvalidRequest(f"{path} cannot be read as a workbook: {error}") from None


def _text(cell: Any) -> str:
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return "" if cell is None else str(cell)
