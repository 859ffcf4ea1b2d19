"""Reads weights into the page cache, while the start does other work."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from podllm.models.locate import ResolvedModel
from podllm.system.memory import fits_in_page_cache

_READERS = 8
_PIECE = 1 << 28
_BLOCK = 1 << 22


def read_ahead(found: Sequence[ResolvedModel]) -> None:
    files = {Path(one.path, name): size for one in found for name, size in one.weights.items()}
    if fits_in_page_cache(sum(files.values())):
        os.nice(10)
        with ThreadPoolExecutor(_READERS) as pool:
            for file, size in files.items():
                for offset in range(0, size, _PIECE):
                    pool.submit(_read_piece, file, offset)


def _read_piece(file: Path, offset: int) -> None:
    block = bytearray(_BLOCK)
    with suppress(OSError), file.open("rb", buffering=0) as data:  # The engine reports a fault.
        data.seek(offset)
        while data.tell() < offset + _PIECE and data.readinto(block):
            pass
