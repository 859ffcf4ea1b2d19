"""A local Generator's processes: who can reach them, and that they end."""

import gc
import os
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from podllm import Generator, InvalidRequest, ServerError, StartupError, generate
from podllm.client import LocalEngine
from podllm.config import Config, with_options
from podllm.start.local_child import private_channels
from tests.client.watching import FAKE_CHILD, LocalChild
from tests.support.fake_engine import counted
from tests.support.process import Process

USE_FAKE = f"import podllm.client.local; podllm.client.local.CHILD_COMMAND = {FAKE_CHILD}\n"


@pytest.fixture
def leaves_no_process():
    before = psutil.Process().children()
    yield
    assert set(psutil.Process().children()) <= set(before)


def assert_private(child):
    """Return the TCP addresses that it listens on."""
    sockets = [one for process in child.processes for one in process.net_connections("all")]
    paths = {one.laddr for one in sockets if one.family == socket.AF_UNIX and one.laddr}
    assert str(child.socket) in paths
    for folder in (Path(path).parent.stat() for path in paths):
        assert (stat.S_IMODE(folder.st_mode), folder.st_uid) == (0o700, os.getuid())
    return {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}


def test_the_child_is_private_and_close_leaves_nothing(fake_child, monkeypatch, tmp_path):
    deep = tmp_path / ("x" * 120)
    deep.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    with Generator("fake", hf_token="hf_secret") as llm:
        child = LocalChild()
        assert not assert_private(child)
        assert not any("hf_secret" in " ".join(process.cmdline()) for process in child.processes)
        held = llm.stream("stall")
        next(held)
        with ThreadPoolExecutor() as threads:
            running = threads.submit(llm.generate, "stall")
            child.wait_until_running(2)
            llm.close()
    assert child.survivors() == []
    assert not child.socket.parent.exists()
    for late in (running.result, lambda: next(held), lambda: llm.generate("a")):
        with pytest.raises(InvalidRequest, match="closed"):
            late()


@pytest.mark.parametrize(
    ("options", "on_loopback"),
    [
        ({"tensor_parallel_size": 2}, True),
        ({"distributed_executor_backend": "ray"}, False),
        ({"nnodes": 2}, False),
    ],
)
def test_only_an_engine_on_several_machines_listens_on_the_network(options, on_loopback):
    channels = private_channels(Config(with_options({}, options)), "/private")
    assert channels["VLLM_RPC_BASE_PATH"] == "/private"
    assert ({"VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"} <= channels.keys()) is on_loopback


def test_it_outlives_the_thread_that_made_it_but_not_its_last_reference(fake_child):
    with ThreadPoolExecutor(1) as thread:
        llm = thread.submit(Generator, "fake").result()
    child = LocalChild()
    assert llm.generate("a", max_tokens=2)[0][0].text == counted(2)
    del llm
    gc.collect()
    assert child.survivors(timeout=60) == []


def test_options_come_from_the_arguments_alone(fake_child, monkeypatch, tmp_path):
    (tmp_path / ".env").write_text("MAX_INPUT_BYTES=1\n")
    (tmp_path / "json.py").write_text("raise SystemExit('A file of the caller was imported.')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MAX_SEQUENCES_PER_JOB", "1")
    with Generator("fake", default_max_tokens=3) as llm:
        assert [sample.text for sample in llm.generate("a", n=2)[0]] == [counted(3)] * 2


async def test_a_workers_limits_do_not_hold_it_back(fake_child):
    environ = {"MAX_CONCURRENCY": "1", "PODLLM_API_KEY": "key", "DEFAULT_MAX_TOKENS": "600"}
    environ["VLLM_API_KEY"] = "key"
    with LocalEngine({"model": "fake"}, environ) as engine:
        async with engine.connect() as connection:
            (answer,) = await connection.answer([{"prompt": "wide"}])
            assert len(answer.choices[0]["text"]) == 6_000_000
            streams = [connection.stream({"prompt": "stall"}, {}) for _ in range(40)]
            assert [await anext(stream) for stream in streams] == [" 0"] * 40
            for stream in streams:
                await stream.aclose()


@pytest.mark.usefixtures("leaves_no_process", "no_retry_pauses")
def test_a_dead_engine_raises_and_is_blamed_on_no_prompt(fake_child):
    with Generator("fake") as llm:
        ((failed,),) = llm.generate("fail", on_error="return")
        assert isinstance(failed.error, ServerError)
        for prompt in ("die", "a"):
            with pytest.raises(ServerError, match="engine died"):
                llm.generate(prompt, on_error="return")


def test_a_killed_child_ends_the_call_that_was_running(fake_child):
    with Generator("fake") as llm, ThreadPoolExecutor() as threads:
        child = LocalChild()
        running = threads.submit(llm.generate, "stall", on_error="return")
        child.wait_until_running(1)
        child.process.kill()
        with pytest.raises(ServerError, match="was killed"):
            running.result()
    assert child.survivors(timeout=60) == []


@pytest.mark.usefixtures("leaves_no_process")
def test_a_failed_start_raises_its_cause(fake_child, monkeypatch):
    monkeypatch.setenv("FAKE_LOAD_ERROR", "The model is gated.")
    with pytest.raises(StartupError, match="The model is gated"):
        Generator("fake")
    monkeypatch.setattr("podllm.client.local.CHILD_COMMAND", ("-c", "raise SystemExit(3)"))
    with pytest.raises(StartupError, match="exit code 3"):
        LocalEngine({"model": "fake"})


@pytest.mark.usefixtures("leaves_no_process")
def test_the_function_answers_and_frees_everything_on_an_exception_too(fake_child):
    answers = generate(iter(["a", "b"]), llm="fake", default_max_tokens=2, seed=1)
    assert answers == ([counted(2)] * 2, [[0, 1]] * 2, [[-1.0, -1.0]] * 2)
    with pytest.raises(InvalidRequest):
        generate(["word " * 3000], "fake")


def test_ctrl_c_in_a_terminal_spares_the_engine_and_an_exit_ends_it():
    program = """
import os, signal
os.setsid()
signal.signal(signal.SIGINT, signal.default_int_handler)
llm = podllm.Generator("fake")
if os.fork() == 0:
    try:
        llm.generate("a")
    except podllm.InvalidRequest as error:
        raise SystemExit(error)
os.wait()
try:
    print("loaded")
    llm.generate("stall")
except KeyboardInterrupt:
    print("answer:", llm.generate("a", max_tokens=2)[0][0].text)
"""
    with Process("-c", USE_FAKE + program) as script:
        script.wait_for("loaded")
        child = LocalChild(script.pid)
        child.wait_until_running(1)
        os.killpg(script.pid, signal.SIGINT)
        assert script.wait() == 0
        assert child.survivors() == []
    fork_refused, *rest = script.log.splitlines()
    assert "not after a fork" in fork_refused
    assert rest == ["loaded", f"answer: {counted(2)}"]
    assert not child.socket.parent.exists()


def test_ctrl_c_during_the_load_leaves_no_process(tmp_path):
    os.mkfifo(tmp_path / "gate")
    program = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    podllm.Generator("fake")
except KeyboardInterrupt:
    print("interrupted")
    signal.pause()
"""
    with Process("-c", USE_FAKE + program, FAKE_LOAD_GATE=tmp_path / "gate") as script:
        script.wait_for("Waiting at the gate")
        child = LocalChild(script.pid)
        script.popen.send_signal(signal.SIGINT)
        script.wait_for("interrupted")
        assert child.survivors() == []


@pytest.mark.engine
def test_a_killed_caller_leaves_no_process(fast_model, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import signal, sys
from podllm import Generator
llm = Generator({fast_model!r}, max_model_len=128)
print("tokens:", len(llm.generate("One,", max_tokens=3, ignore_eos=True)[0][0].token_ids))
print("torch:", "torch" in sys.modules)
signal.pause()
""")
    with Process(tmp_path / "script.py") as script:
        assert script.wait_for(r"tokens: (\d+)\ntorch: (\w+)").groups() == ("3", "False")
        child = LocalChild(script.pid)
        assert assert_private(child) <= {"127.0.0.1"}  # PyTorch's own, between its ranks.
        script.popen.kill()
        assert child.survivors(timeout=60) == []


@pytest.mark.engine
@pytest.mark.usefixtures("leaves_no_process")
def test_a_misspelt_option_raises_with_the_nearest_name(fast_model):
    with pytest.raises(StartupError, match=r"(?i)max_modle_len.*max_model_len"):
        Generator(fast_model, max_modle_len=512)
