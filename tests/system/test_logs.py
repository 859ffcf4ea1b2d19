import json

import pytest

from podllm.config import with_options
from tests.support.process import Process

PRINT_EVERY_WAY = """
import json, logging, multiprocessing, os, sys, warnings
from podllm.system.logs import configure_logging

early = logging.getLogger("library")
early.addHandler(logging.StreamHandler())
text, environ = sys.argv[1], json.loads(sys.argv[2])
configure_logging("INFO", environ)

def fail():
    raise RuntimeError(text)

print(text)
print(json.dumps(text))
early.error("%r", text)
logging.getLogger("podllm.part").info(text)
warnings.warn(text)
child = multiprocessing.get_context("fork").Process(target=fail)
child.start()
child.join()
fail()
"""


def printed(text, environ, **variables):
    with Process("-c", PRINT_EVERY_WAY, text, json.dumps(environ), **variables) as process:
        process.wait()
    return process.log


def test_secrets_are_hidden_wherever_they_were_given_and_however_they_are_printed(tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("hf-token: zq-yaml\napi_key:\n  - zq-yaml-list\n")
    environ = {
        "HF_TOKEN": ' "zq-quoted" ',
        "PODLLM_API_KEY": "zq-back\\slash",
        "AWS_SECRET_ACCESS_KEY": "zq-aws/+é",
        "RUNPOD_SECRET_db": "zq-runpod",
        "DB_PASSWORD": "zq-1",
        "HTTPS_PROXY": "http://user:zq-pr%40xy@proxy.invalid",
        "MODEL_NAME": "https://models.invalid/m?version=1&token=zq-query",
        "MODEL_LOADER_EXTRA_CONFIG": '{"s3_secret_access_key": "zq-json value"}',
        "VLLM_EXTRA_ARGS": "--hf-token=zq-equals --api-key zq-first 'zq-second one' --seed 1",
        "VLLM_CONFIG_FILE": str(config),
    }
    secrets = (
        "zq-quoted zq-back\\slash zq-aws/+é zq-runpod zq-1 zq-pr%40xy zq-pr@xy zq-query "
        "zq-json value zq-equals zq-first zq-second one zq-yaml zq-yaml-list zq-process "
        f"hf_zq{'a' * 32}"
    )
    log = printed(f"<{secrets}>", environ, RUNPOD_AI_API_KEY="zq-process")
    assert log.count(f"<{' '.join(['[hidden]'] * 16)}>") == 7
    assert "zq" not in log


@pytest.mark.parametrize(
    ("encoding", "environ"),
    [
        ("utf-8", {"VLLM_CONFIG_FILE": "~/vllm.yaml"}),
        ("utf-16", {"VLLM_CONFIG_FILE": "FOLDER/vllm.yaml"}),
        ("utf-8", with_options({}, {"vllm_config_file": "FOLDER/vllm.yaml"})),
    ],
)
def test_a_secret_is_hidden_in_every_file_that_the_configuration_reads(tmp_path, encoding, environ):
    (tmp_path / "vllm.yaml").write_text("api-key: zq-yaml\n", encoding)
    environ = {name: value.replace("FOLDER", str(tmp_path)) for name, value in environ.items()}
    assert printed("<zq-yaml>", environ, HOME=tmp_path).count("<[hidden]>") == 7


def test_a_secret_beside_an_unclosed_quote_is_hidden():
    assert "zq" not in printed("zq-value", {"VLLM_EXTRA_ARGS": "--hf-token zq-value --x 'open"})


def test_what_is_no_secret_stays_readable():
    text = "org/model 8192 true <|end|> /run/secrets/hf testing content"
    environ = {
        "TOKENIZER": "org/model",
        "MAX_NUM_BATCHED_TOKENS": "8192",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "true",
        "HF_OVERRIDES": '{"eos_token": "<|end|>"}',
        "HF_TOKEN_PATH": "/run/secrets/hf",
        "PODLLM_API_KEY": "test",
        "CUSTOM_CHAT_TEMPLATE": "{% set key = 'content' %}",
        "VLLM_EXTRA_ARGS": "--api-key zq-value --tokenizer org/model",
    }
    assert printed(text, environ).count(text) == 7


def test_the_level_holds_for_podllm_and_vllm():
    program = (
        "import logging, os; from podllm.system.logs import configure_logging\n"
        "configure_logging('WARNING', {}); log = logging.getLogger('podllm.part')\n"
        "log.info('quiet'); log.warning('vLLM is at %s', os.environ['VLLM_LOGGING_LEVEL'])"
    )
    with Process("-c", program) as process:
        process.wait()
    assert "vLLM is at WARNING" in process.log
    assert "quiet" not in process.log


def test_a_spawned_vllm_process_finds_the_plugin_that_hides_secrets():
    program = (
        "from importlib.metadata import entry_points\n"
        "entry_points(group='vllm.general_plugins')['podllm_secrets'].load()()\n"
        "print('The key is zq-value')"
    )
    with Process("-c", program, HF_TOKEN="zq-value") as process:
        process.wait()
    assert process.log == "The key is [hidden]\n"


def test_a_short_value_of_any_key_is_no_secret():
    text = "context 8192 by name"
    assert printed(text, {"CACHE_KEY": "8192", "SORT_KEY": "name"}).count(text) == 7
    assert "zq" not in printed("zq-longer zq-1", {"SIGNING_KEY": "zq-longer", "API_KEY": "zq-1"})


def test_hiding_leaves_printed_json_whole():
    program = (
        "from podllm.cli.output import environment, print_json\n"
        "environment(); print_json({'context': 8192, 'notes': ['it is 8192', 'a context']})"
    )
    with Process("-c", program, DB_PASSWORD="8192", MY_TOKEN="context") as process:
        process.wait()
    assert json.loads(process.log) == {"context": 8192, "notes": ["it is [hidden]", "a [hidden]"]}
