"""`fake_batch`, which samples its memory during each pass over the rows or the results."""

import gc
import json
import runpy
import tracemalloc

import pyarrow

from podllm.batch.progress import Progress
from podllm.batch.reading.data_set import DataSet

ROWS_PER_SAMPLE = 32


def sampled(method):
    def each(*arguments):
        python, arrow = [], []
        for number, item in enumerate(method(*arguments)):
            if number % ROWS_PER_SAMPLE == 0:
                gc.collect()
                python.append(tracemalloc.get_traced_memory()[0])
                arrow.append(pyarrow.default_memory_pool().max_memory())
            yield item
        print("Samples:", json.dumps([python, arrow]), flush=True)

    return each


if __name__ == "__main__":
    DataSet.rows, Progress.in_order = sampled(DataSet.rows), sampled(Progress.in_order)
    pyarrow.array([0])  # It imports pandas, which is slow to trace and to collect.
    import podllm.batch.run  # noqa: F401

    gc.freeze()
    tracemalloc.start()
    runpy.run_module("tests.batch.fake_batch", run_name="__main__")
