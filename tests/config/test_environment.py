from types import SimpleNamespace

import pytest

from podllm.config import Config, environment, read_environment, resolve
from podllm.errors import StartupError

SAVED = """\
# The café's model
export MODEL_NAME = "org/model"  # from the hub
MAX_NUM_SEQS=8 # eight

HF_OVERRIDES='{"a": "#1"}'
QUANTIZATION= # none yet
MEDIA_IO_KWARGS="{"video": {"num_frames": 4}}"
CUSTOM_CHAT_TEMPLATE="one
two"
DOWNLOAD_DIR=${ROOT}/models
"""


@pytest.fixture
def dotenv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ROOT", "/data")
    monkeypatch.setattr(environment, "os", SimpleNamespace(environ={"ROOT": "/data"}))
    return tmp_path / ".env"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(dotenv, encoding, newline):
    dotenv.write_bytes(SAVED.replace("\n", newline).encode(encoding))
    assert read_environment() == {
        "ROOT": "/data",
        "MODEL_NAME": "org/model",
        "MAX_NUM_SEQS": "8",
        "HF_OVERRIDES": '{"a": "#1"}',
        "QUANTIZATION": "",
        "MEDIA_IO_KWARGS": '{"video": {"num_frames": 4}}',
        "CUSTOM_CHAT_TEMPLATE": "one\ntwo",
        "DOWNLOAD_DIR": "/data/models",
    }


@pytest.mark.parametrize("encoding", ["utf-16-le", "cp1252"])
def test_a_file_in_an_encoding_that_it_does_not_name_is_refused(dotenv, encoding):
    dotenv.write_bytes(SAVED.encode(encoding))
    with pytest.raises(StartupError, match=r"\.env, line 1: .*Save the file as UTF-8\.$"):
        read_environment()


def test_the_real_environment_wins(dotenv):
    dotenv.write_text("ROOT=/other\nSEED=1")
    assert read_environment() == {"ROOT": "/data", "SEED": "1"}


def test_a_virtual_environment_called_dotenv_is_no_settings_file(dotenv):
    dotenv.mkdir()
    assert read_environment() == {"ROOT": "/data"}


@pytest.mark.parametrize(
    "line", ["HF_TOKEN: hush-hush", 'HF_TOKEN="hush-hush', "$env:HF_TOKEN=hush-hush"]
)
def test_a_line_that_sets_nothing_is_refused_by_number_alone(dotenv, line):
    dotenv.write_text(f"SEED=1\n\n{line}\n")
    with pytest.raises(StartupError, match=r"Line 3 of \.env") as refusal:
        read_environment()
    assert "hush" not in refusal.value.message


def test_libraries_see_the_file_and_tidied_values(dotenv, monkeypatch):
    monkeypatch.setattr(resolve, "os", environment.os)
    process = environment.os.environ
    process.update(HF_HOME='"/cache"', VLLM_PORT="", VLLM_ATTENTION="None", OTHER="'kept'")
    arguments = {"VLLM_EXTRA_ARGS": "--hf-token from-arguments"}
    Config({"CUDA_VISIBLE_DEVICES": "1", "ROOT": "/other", **arguments}).export()
    assert process == arguments | {
        "ROOT": "/data",
        "HF_HOME": "/cache",
        "OTHER": "'kept'",
        "CUDA_VISIBLE_DEVICES": "1",
        "HF_TOKEN": "from-arguments",
    }
