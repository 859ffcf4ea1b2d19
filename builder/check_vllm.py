"""`make check-vllm`: runs the engine's tests on an official vLLM wheel, without a GPU."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from builder.official_vllm import INTERPRETER_VARIABLES, install_for_cpu, newest_release
from builder.tools import ROOT
from podllm.vllm_releases import SHIPPED
from tests.support.releases import claim_unknown_release

_GREEDY = "engine/test_against_transformers.py::test_greedy_answers_agree"
_SPEED_UPS = "engine/test_patches.py::test_speed_ups_apply_only_on_a_checked_release"
_GUARANTEE = "engine/structured/test_guarantee.py"
_FAULTS = "e2e/test_engine_faults.py"
_ONE_SLOT = f"{_FAULTS}::TestAnEngineWithOneSlot"
_DEATH = f"{_FAULTS}::test_a_dead_engine_fails_the_running_jobs_and_burns_no_queued_one"

EVERY_KIND = [
    _SPEED_UPS,
    "engine/test_against_transformers.py",
    "engine/test_native_jobs.py",
    "engine/test_openai_jobs.py",
    "engine/test_route_fields.py",
    "engine/test_whole_requests.py",
    "jobs/test_client_types.py",
    "engine/test_cache_salt.py",
    "engine/test_wrap_and_tracing.py::test_a_wraps_salt_keeps_callers_apart_whatever_their_own",
    "engine/test_wrap_and_tracing.py::test_a_call_without_the_key_is_refused",
    "engine/preflight/test_parsers.py::test_a_parser_chosen_by_a_marker_reads_the_familys_calls",
    "engine/parsers/test_on_the_engine.py",
    "engine/structured/test_schemas.py",
    "engine/structured/test_manager.py",
    "engine/structured/test_backends.py::test_tool_calls_are_followed_in_the_engine",
    "engine/structured/test_jobs.py::test_back_ends_share_a_batch",
    f"{_GUARANTEE}::TestWithSmol",
    f"{_GUARANTEE}::TestOnEveryShape",
    f"{_GUARANTEE}::test_a_seed_gives_one_answer_however_its_prompt_is_read",
    "engine/test_configured_worker.py",
    "engine/test_adapters_on_demand.py",
    "engine/test_removed_adapters.py",
    "engine/test_other_models.py",
    "engine/test_many_images.py",
    "engine/sparse/test_on_the_engine.py",
    "engine/runtime",
    "engine/preflight/test_options.py",
    "engine/preflight/test_vllm_tables.py",
    "builder/test_hub_listing.py::test_every_field_is_a_setting_and_shows_its_true_default",
    f"{_ONE_SLOT}::test_a_cancelled_stream_leaves_the_engine",
    f"{_ONE_SLOT}::test_a_cancelled_unstreamed_job_leaves_the_engine",
    _DEATH,
    "e2e/test_fitting_the_gpu.py",
]
SLICE = [
    _GREEDY,
    _SPEED_UPS,
    "engine/test_against_transformers.py::test_logprobs_agree",
    "engine/test_native_jobs.py::test_seeded_samples_differ_from_each_other_but_not_between_runs",
    "engine/test_route_fields.py::test_guided_decoding_binds_the_answer",
    "engine/test_openai_jobs.py::test_a_routes_refusal_is_the_jobs_error",
    "engine/parsers/test_on_the_engine.py::test_a_chat_gets_its_reasoning_and_its_call",
    "engine/test_adapters_on_demand.py::test_an_adapter_in_a_folder_answers_every_shape_of_job",
    _DEATH,
]
WITHOUT_SPEED_UPS = [_GREEDY, _SPEED_UPS]


def passes(python: Path, tests: list[str], options: list[str], **variables: str) -> bool:
    command = [str(python), "-m", "pytest", *options, *(f"tests/{test}" for test in tests)]
    environment = os.environ | INTERPRETER_VARIABLES | variables
    return not subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode


def main() -> None:
    parser = argparse.ArgumentParser(prog="make check-vllm", epilog="Other flags go to pytest.")
    parser.add_argument("--version", help="by default the newest release")
    parser.add_argument("--slice", action="store_true", help="a few jobs, on the image's release")
    args, options = parser.parse_known_args()
    version = args.version or (SHIPPED.version if args.slice else newest_release())
    python = install_for_cpu(version := version.removeprefix("v"))

    options = ["-n", "2", "--dist", "loadgroup", *options]
    passed = passes(python, SLICE if args.slice else EVERY_KIND, options)
    if not args.slice:
        with tempfile.TemporaryDirectory() as folder:
            claim_unknown_release(Path(folder), "vllm")
            passed &= passes(python, WITHOUT_SPEED_UPS, [*options, "-n", "0"], PYTHONPATH=folder)
    if not passed:
        sys.exit(f"podllm does not pass on vLLM {version}.")
    print(f"podllm passed on the official wheel of vLLM {version}.")


if __name__ == "__main__":
    main()
