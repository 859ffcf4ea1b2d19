"""`fake_batch`, which prints the most bytes that Python and Arrow each held at once."""

import atexit
import runpy
import tracemalloc

import pyarrow.parquet

import podllm.batch.run  # noqa: F401  Imports are slow to trace, and the same for any input.


@atexit.register
def report():
    print("Peaks:", tracemalloc.get_traced_memory()[1], pyarrow.default_memory_pool().max_memory())


tracemalloc.start()
runpy.run_module("tests.batch.fake_batch", run_name="__main__")
