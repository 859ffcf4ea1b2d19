"""However a batch is stopped, the same command finishes it, and redoes nothing that was saved."""

import json
import resource
import shutil
import signal

import psutil
import pytest

from tests.batch.harness import SOME_SAVED, Batch, batch_of, engines, generated_tokens
from tests.models.samples import SMALL, write_files
from tests.support.fake_engine import counted
from tests.support.hub import Hub, safetensors
from tests.support.process import ROOT
from tests.support.servers import FAKE, serve
from tests.support.survivors import survivors

TOKENS = 10
PROMPTS = [f"slow {number}" for number in range(120)]


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path, PROMPTS, "--max-tokens", TOKENS, "--batch-size", 2, "--window", 8)


def assert_resumes(batch):
    saved = batch.saved()
    assert 0 < saved < len(PROMPTS)
    assert not batch.output.exists()
    log = batch.run(MAX_NUM_SEQS=7)
    assert generated_tokens(log) == (len(PROMPTS) - saved) * TOKENS
    answers = [(result["input"], result["output"]) for result in batch.results()]
    assert answers == [(prompt, [counted(TOKENS)]) for prompt in PROMPTS]
    assert not batch.progress.exists()


@pytest.mark.parametrize(
    ("stop", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_after_a_signal(batch, stop, code):
    with batch.start() as process:
        process.wait_for(SOME_SAVED)
        started = process.descendants()
        process.popen.send_signal(stop)
        assert process.wait() == code, process.log
        assert not survivors(started, timeout=60)
    assert ("The same command resumes." in process.log) == (stop != signal.SIGKILL)
    assert_resumes(batch)


def test_after_the_engine_died(batch):
    with batch.start() as process:
        process.wait_for(SOME_SAVED)
        engines(process)[0].kill()
        assert process.wait() == 2, process.log
    assert "engine was killed" in process.log
    assert_resumes(batch)


def test_after_the_disk_was_full(batch):
    with batch.start() as process:
        process.wait_for(SOME_SAVED)
        room = batch.progress.stat().st_size + 1000
        psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (room, room))
        assert process.wait() == 2, process.log
    assert f"Cannot write {batch.progress}" in process.log
    assert_resumes(batch)


def test_a_slow_row_keeps_no_later_one_from_being_saved(tmp_path):
    batch = Batch(tmp_path, ["stall", "quick"], "--max-tokens", 2, "--batch-size", 1)
    with batch.start() as process:
        process.wait_for(SOME_SAVED)
    assert json.loads(batch.progress.read_bytes().splitlines()[1])["index"] == 1


def model(fill):
    return SMALL | {"model.safetensors": safetensors(2_000_000, fill)}


def interrupt(batch, *flags, **variables):
    with batch.start(*flags, **variables) as process:
        process.wait_for(SOME_SAVED)
    return json.loads(batch.progress.read_bytes().splitlines()[0])


@pytest.fixture
def hub(tmp_path):
    with Hub() as hub:
        hub.variables = hub.environment | {"FAKE_FETCH": 1, "MODEL_NAME": "Org/Model"}
        hub.variables |= {"HF_HUB_CACHE": tmp_path / "cache", "HF_TOKEN": ""}
        yield hub


def test_a_resume_uses_its_commit_after_the_branch_has_moved(batch, hub, tmp_path):
    commit = hub.publish("Org/Model", model(b"old"))
    header = interrupt(batch, **hub.variables)
    assert (header["version"], header["revisions"]["model"]) == (2, f"org/model@{commit}")
    hub.publish("Org/Model", model(b"new"))
    elsewhere = hub.variables | {"HF_HUB_CACHE": tmp_path / "another machine"}
    assert "use_minference was unset" in batch.run("--use-minference", expect=2, **elsewhere)
    assert "Resuming" in batch.run(**elsewhere)
    assert [path.name for path in tmp_path.glob("another machine/*/snapshots/*")] == [commit]


@pytest.mark.long
def test_a_data_sets_commit_holds_until_another_batch_overwrites_it(tmp_path, hub, fake_server):
    def publish(prompts):
        lines = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)
        hub.publish("datasets/org/rows", {"test.jsonl": lines.encode()})

    flags = ("--endpoint", fake_server.url, "--window", 8, "--batch-size", 2, "--overwrite")
    batch = batch_of("hf://datasets/org/rows", tmp_path, *flags)
    variables = hub.environment | {"HF_HOME": tmp_path / "cache"}
    publish(PROMPTS)
    interrupt(batch, "--max-tokens", TOKENS, **variables)
    publish(["New"])
    saved = batch.progress.read_bytes()
    assert "Resuming" in batch.run("--max-tokens", TOKENS, **variables)
    assert [result["input"] for result in batch.results()] == PROMPTS
    batch.progress.write_bytes(saved)
    batch.run("--max-tokens", 1, **variables)
    assert [result["input"] for result in batch.results()] == ["New"]


@pytest.mark.long
def test_a_resume_stops_if_a_folders_weights_have_changed(batch, tmp_path):
    variables = {"FAKE_FETCH": 1, "MODEL_NAME": write_files(tmp_path / "model", model(b"old"))}
    interrupt(batch, **variables)
    before = batch.progress.read_bytes()
    write_files(tmp_path / "model", model(b"new"))
    assert "another model's answers" in batch.run(expect=2, **variables)
    assert batch.progress.read_bytes() == before
    write_files(tmp_path / "model", model(b"old") | {"README.md": b"Notes"})
    assert "Resuming" in batch.run(**variables)


@pytest.mark.long
def test_a_resume_stops_if_the_endpoint_has_another_commit(batch, hub):
    old = hub.publish("Org/Model", model(b"old"))
    with serve(FAKE, **hub.variables) as server:
        interrupt(batch, "--endpoint", server.url)
    new = hub.publish("Org/Model", model(b"new"))
    with serve(FAKE, REFRESH_MODEL=True, **hub.variables) as server:
        log = batch.run("--endpoint", server.url, expect=2)
    assert f'model was "org/model@{old}" and is now "org/model@{new}"' in log


@pytest.fixture
def version_1(tmp_path):
    """Progress in the first format, torn in its last line. These files must never change."""
    batch = Batch(tmp_path, [], "--model", "fake", "--dtype", "float32", "--max-tokens", 2)
    shutil.copytree(ROOT / "tests/batch/fixtures/version_1", tmp_path, dirs_exist_ok=True)
    return batch


def test_a_version_1_progress_file_resumes(version_1):
    log = version_1.run(expect=1)
    outputs = [result.get("output") for result in version_1.results()]
    assert outputs == [[" saved 0"], [counted(2)], None, [" saved 3"], [counted(2)]]
    assert "4 answered, 1 failed" in log


def test_rows_that_the_first_release_misread_are_done_again(tmp_path):
    """That release wrote this file. Its answers were then marked "saved"."""
    batch = Batch(tmp_path, [], "--model", "fake", "--max-tokens", 2)
    shutil.copytree(ROOT / "tests/batch/fixtures/version_1_misread", tmp_path, dirs_exist_ok=True)
    assert "done again: 6" in batch.run()
    *native, request, turns = batch.results()
    kept = [result["output"] == [" saved"] for result in native]
    assert kept == [True, False, False, False, False, True]
    assert [result["usage"]["input"] for result in native[1:5]] == [3, 3, 1, 3]
    assert (request["error"], len(turns["turn_outputs"][0])) == (None, 2)


def written_by_the_release(name, source, folder, *flags):
    shutil.copytree(ROOT / "tests/batch/fixtures" / name, folder, dirs_exist_ok=True)
    return batch_of(source, folder, "--model", "fake", "--max-tokens", 2, *flags)


def test_the_last_release_of_version_1_is_migrated_once(tmp_path):
    """It took README.txt for data, continued questions as text, and did not record MInference."""
    flags = ("--dtype", "float32", "--default-system-prompt", "Hello", "--use-minference")
    batch = written_by_the_release("version_1_released", "in", tmp_path, *flags)
    assert "done again: 4" in batch.run(expect=2, FAKE_LOAD_ERROR="Not now.")
    assert "minference" in batch.run("--minference-density", 0.5, expect=2).splitlines()[-1]
    log = batch.run()
    assert ("done again" in log, generated_tokens(log)) == (False, 3 * 2)
    assert [result.get("error") for result in batch.results()] == [None] * 7


@pytest.mark.long
def test_a_table_that_is_refused_now_resumes_once_it_is_mended(tmp_path):
    batch = written_by_the_release("version_1_table", "rows.csv", tmp_path)
    table, before = tmp_path / "rows.csv", batch.progress.read_bytes()
    mended = table.read_text().replace("three", "three,c")
    assert "the header has 3 cells" in batch.run(expect=2)
    table.write_text(mended.replace("o", "0", 3).replace("pr0mpt", "prompt"))
    assert "a different input" in batch.run(expect=2)
    assert batch.progress.read_bytes() == before
    table.write_text(mended)
    assert generated_tokens(batch.run()) == 2
    assert [result["metadata"]["label"] for result in batch.results()] == [*"abcd"]


def test_a_changed_input_or_option_is_not_mixed_in(version_1):
    before = version_1.progress.read_bytes()
    assert "temperature was unset and is now 0.5" in version_1.run(expect=2, TEMPERATURE=0.5)
    assert "max_model_len was unset" in version_1.run(expect=2, MAX_MODEL_LEN=99)
    version_1.input.write_text(version_1.input.read_text().replace("zero", "nil"))
    assert "a different input" in version_1.run(expect=2)
    assert version_1.progress.read_bytes() == before

    version_1.run("--overwrite", expect=1)
    assert version_1.results()[0]["output"] == [counted(2)]
