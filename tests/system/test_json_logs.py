import json

from tests.support.process import Process

PROGRAM = """
import logging, multiprocessing, os, sys, warnings
from podllm.system.json_logs import use_json_logs
from podllm.system.logs import configure_logging, current_request_id, log_fields
from podllm.system.processes import spawn

configure_logging("INFO", {"PODLLM_API_KEY": "time"})
use_json_logs()
log = logging.getLogger("podllm.part")
print("two", "words")
print("\\r10%", end="", file=sys.stderr)
print("\\r100%", file=sys.stderr)
warnings.warn("a warning")
logging.getLogger("library").error("one\\ntime")
child = "from podllm.system.processes import read_payload; print(read_payload())"
spawn(["-c", child], "spawned").wait()
current_request_id.set("mine")
log_fields(log, count=3, message="a b")
try:
    1 / 0
except ArithmeticError:
    log.exception("caught")
print("unfinished", end="")
raise RuntimeError("uncaught")
"""


def test_whatever_python_prints_is_an_object_a_line_without_secrets():
    with Process("-c", PROGRAM) as process:
        process.wait()
    entries = [json.loads(line) for line in process.log.splitlines()]
    by_message = {entry["message"]: entry for entry in entries if entry["time"]}
    assert {"two words", "100%", "spawned", "unfinished", "RuntimeError: uncaught"} < {*by_message}
    assert any("a warning" in message for message in by_message)
    assert by_message["one\n[hidden]"]["level"] == "ERROR"
    assert "request_id" not in by_message["two words"]
    fields = by_message["count=3 message='a b'"]
    assert (fields["count"], fields["request_id"], fields["logger"]) == (3, "mine", "podllm.part")
    assert by_message["caught"]["exception"].endswith("ZeroDivisionError: division by zero")


NATIVE = """
import os, sys
from podllm.system.json_logs import use_json_logs
from podllm.system.log_relay import relaying_children

use_json_logs()
with relaying_children():
    if not os.fork():
        print("from Python")
        os.write(1, b"zq-secret \\xff\\nlast words")
        os._exit(1)
os.wait()
os.wait()  # The relay.
"""


def test_what_a_childs_native_code_prints_is_too():
    with Process("-c", NATIVE, HF_TOKEN="zq-secret") as process:
        process.wait()
    messages = [json.loads(line)["message"] for line in process.log.splitlines()]
    assert messages == ["from Python", "[hidden] \ufffd", "last words"]


DEAD_RELAY = """
import asyncio, os, psutil
from podllm.system.json_logs import use_json_logs
from podllm.system.log_relay import relaying_children
from podllm.system.processes import replace_dead_children

use_json_logs()
with relaying_children():
    (relay,) = psutil.Process().children()
    relay.kill()
    os.system("echo kept")
asyncio.run(replace_dead_children())
"""


def test_a_dead_relay_is_replaced_and_its_successor_reads_on():
    with Process("-c", DEAD_RELAY) as process:
        process.wait_for('"message": "kept"', timeout=60)


def test_a_test_inputs_output_stays_as_it_is():
    job = json.dumps({"prompt": "a", "max_tokens": 1})
    command = ("-m", "tests.support.fake_podllm", "handler", "--test_input", job)
    with Process(*command, LOG_FORMAT="json") as process:
        assert process.wait() == 0
    *entries, output = map(json.loads, process.log.splitlines())
    assert entries[-1]["message"].startswith("Ready in")
    assert output[0]["choices"][0]["text"] == " 0"
