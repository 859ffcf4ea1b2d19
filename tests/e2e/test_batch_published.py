"""`podllm batch` on data as it is published: hub data sets, media and providers' lines."""

import io
import json
import re
import shutil
from pathlib import Path

import pyarrow
import pytest
from huggingface_hub import snapshot_download
from pyarrow import parquet

from tests.batch.harness import FAKE_BATCH, REAL_BATCH, SOME_SAVED, Batch, batch_of, isolated
from tests.support.hub import Hub
from tests.support.media import noise, picture
from tests.support.models import SMOL, fast_dtype
from tests.support.process import ROOT
from tests.support.survivors import survivors

HI = {"role": "user", "content": "Name a tree."}
ONE_AT_A_TIME = ("--batch-size", 1, "--window", 1, "--temperature", 0)


def table(row_group_size=None, **columns):
    parquet.write_table(pyarrow.table(columns), data := io.BytesIO(), row_group_size)
    return data.getvalue()


def write_files(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def kill_and_resume(batch, rows, meanwhile=lambda: None, **variables):
    with batch.start(**variables) as process:
        process.wait_for(SOME_SAVED)
        started = process.descendants()
        process.popen.kill()
    assert not survivors(started)
    assert 0 < batch.saved() < rows
    meanwhile()
    assert "Resuming" in batch.run(**variables)
    assert [result["index"] for result in batch.results()] == list(range(rows))
    return batch.results()


@pytest.mark.engine
def test_a_line_that_names_another_model_is_answered_by_the_named_one(tmp_path, smol_server):
    body = {"messages": [HI], "max_tokens": 2}
    lines = [
        {"custom_id": "openai", "url": "/v1/chat/completions", "body": body | {"model": "gpt-4o"}},
        {"custom_id": "anthropic", "params": body | {"model": "claude-opus"}},
        {"custom_id": "mistral", "body": body},
    ]
    batch = Batch(tmp_path, lines, "--endpoint", smol_server.url, "--overwrite")
    batch.run(expect=1)
    assert [line["response"]["status_code"] for line in batch.results()] == [404, 200, 200]
    batch.run("--model", SMOL)
    assert [line["response"]["body"]["model"] for line in batch.results()] == [SMOL] * 3


@pytest.mark.engine
def test_a_question_is_a_users_turn_and_a_prefill_is_continued(tmp_path, smol_server):
    prefill = [HI, {"role": "assistant", "content": "One, two, three,"}]
    rows = [{name: HI["content"]} for name in ("question", "instruction", "prompt")]
    rows += [[HI], {"messages": prefill, "continue_final_message": True}]
    rows += [{"question": HI["content"], "apply_chat_template": False}]
    batch = Batch(tmp_path, rows, "--endpoint", smol_server.url, "--temperature", 0)
    batch.run("--max-tokens", 1)
    *_, continued, _ = results = batch.results()
    question, instruction, prompt, chat, _, raw = (one["usage"]["input"] for one in results)
    assert question == instruction == chat > prompt == raw
    assert continued["output"] == [" four"]


@pytest.mark.long
@pytest.mark.engine
def test_a_question_stays_text_for_a_model_with_no_chat_template(tmp_path, fast_model):
    model = Path(shutil.copytree(fast_model, tmp_path / "model"))
    settings = json.loads((model / "tokenizer_config.json").read_text())
    del settings["chat_template"]
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    rows = [{"question": "Why?"}, {"prompt": "Why?"}]
    flags = ("--model", model, "--max-model-len", 256, "--max-tokens", 1)
    batch = Batch(tmp_path, rows, *flags, command=REAL_BATCH)
    assert "2 rows, 4 prompt tokens" in batch.run("--dry-run")
    batch.run()
    assert [result["usage"]["input"] for result in batch.results()] == [2, 2]


@pytest.mark.long
@pytest.mark.engine
def test_a_split_on_the_hub_is_labelled_through_a_kill_and_a_new_commit(tmp_path):
    texts = [f"Order {number} was charged twice." for number in range(24)]

    def publish(test):
        shards = {"train": table(text=["Not this"]), "test": table(text=test)}
        files = {f"data/{name}-00000-of-00001.parquet": data for name, data in shards.items()}
        hub.publish("datasets/acme/tickets", files)

    flags = ("--split", "test", "--template", "Ticket: {text}", "--apply-chat-template")
    flags += ("--schema", ROOT / "examples/label.json", "--max-tokens", 60, *ONE_AT_A_TIME)
    flags += ("--model", snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"]))
    flags += ("--dtype", "float32", "--max-model-len", 256)
    batch = batch_of("hf://datasets/acme/tickets", tmp_path, *flags, command=REAL_BATCH)
    with Hub() as hub:
        publish(texts)
        variables = hub.environment | {"HF_HOME": tmp_path / "cache"}
        results = kill_and_resume(batch, len(texts), lambda: publish(["New"]), **variables)
    assert [result["metadata"]["text"] for result in results] == texts
    assert all(result["parsed"][0].keys() == {"team", "urgent"} for result in results)


@pytest.mark.long
@pytest.mark.engine
def test_a_folder_of_pictures_is_captioned_through_a_kill(tmp_path):
    colours = ["red", "green", "yellow", "blue"]
    files = {f"{number}.png": picture(colour, 64) for number, colour in enumerate(colours)}
    flags = ("--template", "{image} What colour is this? Answer in one word.", *ONE_AT_A_TIME)
    flags += ("--model", "HuggingFaceTB/SmolVLM-256M-Instruct", "--dtype", fast_dtype())
    flags += ("--mm-processor-kwargs", '{"do_image_splitting": false}', "--skip-mm-profiling")
    flags += ("--max-model-len", 512, "--max-tokens", 4)
    batch = batch_of(write_files(tmp_path / "in", files), tmp_path, *flags, command=REAL_BATCH)
    results = kill_and_resume(batch, len(files))
    assert [result["output"][0].lower().strip(" .") for result in results] == colours
    assert [result["id"] for result in results] == list(files)
    assert "base64" not in batch.output.read_text()


@pytest.mark.long
@pytest.mark.engine
def test_a_folder_of_recordings_is_transcribed_through_a_kill(tmp_path):
    speech = (ROOT / "tests/engine/data/weather.ogg").read_bytes()
    folder = write_files(tmp_path / "in", {f"{number}.ogg": speech for number in range(8)})
    flags = ("--model", "openai/whisper-tiny", "--language", "en", *ONE_AT_A_TIME)
    results = kill_and_resume(batch_of(folder, tmp_path, *flags, command=REAL_BATCH), 8)
    assert all("today" in result["output"][0].lower() for result in results)
    assert results[0]["input"] == {"type": "audio", "path": "0.ogg"}


@pytest.mark.long
def test_pictures_reach_rays_engines(tmp_path):
    folder = write_files(tmp_path / "in", {"a.png": picture(), "b.png": b"no picture"})
    flags = ("--template", "{image} Hue?", "--instances", 1, "--max-tokens", 1)
    batch = batch_of(folder, tmp_path, *flags, command=isolated(*FAKE_BATCH))
    batch.run(expect=1)
    answered, failed = batch.results()
    assert answered["output"] == [" 0"]
    assert "none of these formats" in failed["error"]["message"]


# The peak that getrusage gives may be the parent's, from before the exec.
WITH_PEAK = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read()))
runpy.run_module("tests.batch.fake_batch", run_name="__main__")
"""


@pytest.mark.long
@pytest.mark.parametrize("layout", ["files", "hub"])
def test_ten_times_the_pictures_take_about_the_same_memory(tmp_path, fake_server, layout):
    large = noise(seed=0, side=400)

    def peak(count):
        folder = write_files(tmp_path / str(count), {"0.bmp": large})
        if layout == "files":
            for number in range(1, count):
                (folder / f"{number}.bmp").hardlink_to(folder / "0.bmp")
        else:
            (folder / "README.md").write_text(
                "---\nconfigs: [{config_name: a, data_files: '*.parquet'}]\n---\n"
            )
            (folder / "rows.parquet").write_bytes(table(20, image=[large] * count))
        flags = ("--template", "{image} Hue?", "--endpoint", fake_server.url, "--max-tokens", 1)
        batch = batch_of(folder, tmp_path / f"run {count}", *flags, command=("-c", WITH_PEAK))
        kilobytes = int(re.search(r"VmHWM:\s+(\d+)", batch.run())[1])
        assert len(batch.results()) == count
        return kilobytes * 1024

    few, many = peak(150), peak(1500)
    print(f"Peak memory: {few / 1e6:.0f} MB, and {many / 1e6:.0f} MB at ten times the rows.")
    assert many - few < 0.15 * 1350 * len(large)
