"""A name works wherever an id does."""

import json
import os
from pathlib import Path

import pytest

from podllm import Generator, InvalidRequest
from podllm.client.lookup import resolve, served_names
from tests.support.runpod_api import KEY, Fault


def test_a_generator_and_a_batch_take_a_name(podllm, runpod):
    runpod.add("other"), runpod.add("my chat")
    with Generator.connect("my chat") as llm:
        assert llm.generate("a", max_tokens=2)
    Path("in.jsonl").write_text('{"prompt": "a"}\n')
    ended = podllm("batch in.jsonl --output out.jsonl --max-tokens 2 --endpoint", "my chat")
    assert ended.code == 0, ended.err
    assert json.loads(Path("out.jsonl").read_text())["output"]
    assert [bool(one.queue.jobs) for one in runpod.endpoints.values()] == [False, True]


async def test_a_name_is_found_with_a_given_key_inside_a_running_loop(runpod):
    runpod.add("chat", type="LOAD_BALANCER", scaling={"type": "REQUEST_COUNT", "requestCount": 1})
    target = resolve("chat", KEY, {**os.environ, "RUNPOD_API_KEY": "another-key"})
    assert (target.url, target.api_key) == (f"{runpod.url}/jobs/v2/ep1", KEY)
    assert target.is_load_balancer
    with pytest.raises(InvalidRequest, match="Did you mean chat"):
        Generator.connect("chats")


def test_an_id_needs_no_management_api(runpod):
    assert resolve("a1b2c3d4e5f6g7", None, os.environ).url.endswith("/a1b2c3d4e5f6g7")
    assert runpod.calls == []
    runpod.inject("GET", Fault(403), *[Fault(503)] * 50)
    for _ in "refused", "outage":
        assert resolve("ep1", None, os.environ).url.endswith("/ep1")


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ({"MODEL": "org/a", "LORA_MODULES": "sql=org/sql"}, ["org/a", "sql"]),
        ({"MODEL_NAME": "org/a", "SERVED_MODEL_NAME": "x,y"}, ["x", "y"]),
        ({"VLLM_EXTRA_ARGS": "org/a --served-model-name x y"}, ["x", "y"]),
        ({"MODEL_NAME": "org/a", "VLLM_CONFIG_FILE": "/runpod-volume/vllm.yaml"}, []),
        ({"LORA_MODULES": "sql=org/sql"}, []),
    ],
)
def test_the_served_names_are_read_from_the_settings_where_they_tell(variables, names):
    assert served_names({"env": variables}) == names
