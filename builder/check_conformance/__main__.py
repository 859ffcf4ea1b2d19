import argparse
import json
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from builder.check_conformance import source
from builder.check_conformance.servers import make_model, podllm_server, vllm_server
from builder.tools import ROOT
from tests.support.environment import child_environment

PAGE = ROOT / "docs/development/checks.md"
_RETRIES = 2  # Many of the tests sample, and a small model may miss.
_AT_ONCE = 4  # A batch of these costs the engine little more than one.

# The others need a kind of model, or a server's option, of their own.
FILES = [
    "anthropic/test_messages.py",
    "serve/tokenize/test_tokenization.py",
    "openai/chat_completion/test_chat.py",
    "openai/chat_completion/test_chat_completion.py",
    "openai/chat_completion/test_chat_echo.py",
    "openai/chat_completion/test_chat_logit_bias_validation.py",
    "openai/chat_completion/test_logprob_token_ids.py",
    "openai/completion/test_completion.py",
    "openai/responses/test_basic.py",
    "openai/responses/test_structured_output.py",
    "openai/test_return_token_ids.py",
]

Outcomes = dict[str, str | None]
"""Each test's failure, or None where it passed."""


def run_tests(folder: Path, files: list[str], url: str, only: list[str] | None = None) -> Outcomes:
    (outcomes := folder / "outcomes.jsonl").write_text("")
    (chosen := folder / "only.json").write_text(json.dumps(only))
    variables = child_environment(
        CONFORMANCE_URL=url,
        CONFORMANCE_OUTCOMES=outcomes,
        CONFORMANCE_ONLY=chosen if only else "",
        HF_HUB_OFFLINE=1,
        PYTHONPATH=folder,
    )
    options = ["-p", "tests.utils", "-q", "--tb=line", "--disable-warnings", "--timeout=120"]
    command = [sys.executable, "-m", "pytest", *options, f"--basetemp={folder / 'tmp'}"]
    if not only or len(only) > _AT_ONCE:
        command += ["-n", str(_AT_ONCE)]
    command += [f"{source.TESTS}/{name}" for name in files]
    ran = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if ran.returncode not in (0, 1):
        sys.exit(f"{ran.stdout}{ran.stderr}vLLM's tests could not be run.")
    return dict(map(json.loads, outcomes.read_text().splitlines()))


def compare(folder: Path, files: list[str], model: Path) -> tuple[Outcomes, dict[str, str]]:
    """The outcomes on vLLM's server, and how those that passed there fail here."""
    print("Testing vLLM's server.", flush=True)
    with vllm_server(model) as url:
        there = run_tests(folder, files, url)
    if not (passed := [test for test, failure in there.items() if failure is None]):
        sys.exit(f"None of {len(there)} tests passes on vLLM's server, so none can be compared.")
    print("Testing podllm serve.", flush=True)
    with podllm_server(model) as url:
        here = dict.fromkeys(passed, "It did not run.") | run_tests(folder, files, url, passed)
        for _ in range(_RETRIES):
            if again := list(unexplained(here)):
                here |= run_tests(folder, files, url, again)
    return there, {test: failure for test, failure in here.items() if failure is not None}


def documented_failures() -> dict[str, str]:
    """Read the manual's table: for each test, the text that its failure must contain."""
    rows = re.findall(r"(?m)^\| (`test_[^|]*) \| `([^|`]+)` \|", PAGE.read_text())
    return {name: text for names, text in rows for name in re.findall(r"`(\w+)`", names)}


def unexplained(outcomes: Outcomes) -> dict[str, str]:
    """The failures other than those that the manual gives for the same test."""
    documented, failures = documented_failures(), {}
    for test, failure in outcomes.items():
        expected = documented.get(test.partition("[")[0].rpartition("::")[2])
        if failure is not None and not (expected and expected in failure):
            failures[test] = failure
    return failures


def report(there: Outcomes, differences: dict[str, str]) -> bool:
    """Print the result, and return whether the manual explains all of it."""
    left = unexplained(dict(differences))
    for test, failure in differences.items():
        label = "UNEXPLAINED" if test in left else "explained"
        print(f"{label}: {test.removeprefix(source.TESTS + '/')}\n    {failure[:300]!r}")
    passed = list(there.values()).count(None)
    print(
        f"{passed} of {len(there)} tests pass on vLLM's server with this model, and "
        f"{passed - len(differences)} of those on podllm."
    )
    return not left


def main() -> None:
    parser = argparse.ArgumentParser(prog="make check-conformance")
    parser.add_argument("files", nargs="*", default=FILES, help=f"under vLLM's {source.TESTS}")
    files = parser.parse_args().files
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the clean-up runs.
    with tempfile.TemporaryDirectory(prefix="podllm-conformance-") as scratch:
        folder = Path(scratch)
        model = make_model(folder / "model")
        source.unpack(source.download(source.installed_version(), folder), folder, model)
        if missing := [name for name in files if not (folder / source.TESTS / name).exists()]:
            sys.exit(f"vLLM's {source.TESTS} has no {', '.join(missing)}.")
        there, differences = compare(folder, files, model)
    if not report(there, differences):
        sys.exit(f"Mend each unexplained one, or give its failure in {PAGE.relative_to(ROOT)}.")


if __name__ == "__main__":
    main()
