import sys
import threading

import pytest

from podllm import Generator, InvalidRequest, StartupError
from podllm.jobs.wrap.loading import WrapFile, pack

WRAPS = """
async def fine(job, call_next):
    yield __name__

async def no_yield(job, call_next):
    return call_next(job)

async def one_argument(job):
    yield job
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "own_package").mkdir()
    for name in ("own_wraps.py", "own_package/inner.py"):
        (tmp_path / name).write_text(WRAPS)
    (tmp_path / "own_broken.py").write_text("\nimport not_there\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("module", ["own_wraps", "own_package.inner", "own_package/inner.py"])
async def test_it_is_found_by_module_or_by_file(module):
    wrap = WrapFile.find(f"{module}:fine").load()
    assert await anext(wrap({}, None)) in module


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own_wraps", "must be module:function"),
        ("own_wraps.fine", "must be module:function"),
        ("absent:fine", "no module absent"),
        ("own_wraps.absent:fine", "no module own_wraps.absent"),
        ("absent.py:fine", "absent.py cannot be read"),
        ("own_wraps:absent", "has no absent"),
        ("own_wraps:no_yield", "with a `yield`"),
        ("own_wraps:one_argument", r"got one of \(job\)"),
        ("own_broken:fine", "No module named 'not_there', in line 2 of .*own_broken.py"),
    ],
)
def test_one_that_cannot_work_is_refused_at_the_start(name, message):
    with pytest.raises(StartupError, match=message):
        WrapFile.find(name).load()


def test_one_that_cannot_reach_another_process_is_refused():
    lock = threading.Lock()

    async def wrap(job, call_next):
        yield lock

    with pytest.raises(StartupError, match="module of its own"):
        pack(wrap)
    with pytest.raises(InvalidRequest, match=r"handler\.py"):
        Generator.connect("http://127.0.0.1:1", wrap=wrap)
