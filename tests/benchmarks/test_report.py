import pytest

from benchmarks.__main__ import PAGE, PARTS
from benchmarks.parts import (
    constraints,
    download,
    large_batch,
    offline,
    parsed,
    scaling,
    sweep,
    worker,
)
from benchmarks.queued_worker import FORMS
from benchmarks.report import number, replace_section


def cells(table, *first):
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()]
    (found,) = [row[len(first) :] for row in rows if tuple(row[: len(first)]) == first]
    return found


def test_each_form_of_job_is_held_against_the_baseline(tmp_path):
    results = {
        "baseline": {"start_s": 50, "short_jobs_per_s": 25, "first_token_median_ms": 100},
        "podllm": {
            "short_jobs_per_s bare": 200,
            "first_token_median_ms bare": 10,
            "start_s": 25,
            "short_jobs_per_s native": 190,
            "short_jobs_per_s OpenAI": 75,
            "first_token_median_ms native": 54,
        },
    }
    table = worker.report(results, tmp_path)

    assert cells(table, "start to first result, s", "-") == ["50", "-", "25", "0.5x", "-"]
    assert cells(table, "short jobs a second", "native") == ["25", "200", "190", "7.6x", "0.95x"]
    assert cells(table, "short jobs a second", "OpenAI") == ["25", "200", "75", "3x", "0.38x"]
    assert cells(table, "first token, median, ms", "native") == ["100", "10", "54", "0.54x", "-"]


def test_figures_have_two_significant_digits():
    assert [number(value) for value in (4905, 28.4, 9.54, 0.314)] == ["4,900", "28", "9.5", "0.31"]


def test_a_contender_that_did_not_run_gives_no_ratio(tmp_path):
    table = worker.report({"podllm": {"start_s": 25}}, tmp_path)
    assert cells(table, "start to first result, s", "-") == ["-", "-", "25", "-", "-"]


def test_a_large_batch_is_held_against_the_bare_engine(tmp_path):
    ours = {"streamed_tokens_per_s native": 900, "queue_cpu_streamed native": 12}
    table = large_batch.report({"podllm": ours | {"streamed_tokens_per_s bare": 1000}}, tmp_path)
    assert cells(table, "native") == ["1,000", "900", "0.9x", "12"]


def test_parsed_streams_are_held_against_the_baseline(tmp_path):
    table = parsed.report({"baseline": {"reasoning": 500}, "podllm": {"reasoning": 100}}, tmp_path)
    assert cells(table, "reasoning") == ["500", "100", "0.2x"]


def test_a_download_is_held_against_the_hub_clients_better_mode(tmp_path):
    http, _, xet, _ = download.CASES
    results = {"hub": {http: 100, xet: 200}, "hub_fast": {xet: 400}, "podllm": {http: 90, xet: 300}}
    table = download.report(results, tmp_path)
    assert cells(table, http) == ["100", "-", "90", "0.9x"]
    assert cells(table, xet) == ["200", "400", "300", "0.75x"]


def test_constraints_are_held_to_their_limits_beside_vllm(tmp_path):
    theirs = {"cpu_s 200 schemas": 4, "cpu_s one schema": 1}
    ours = {"cpu_s 200 schemas": 6, "masks schemas 3": 13, "cpu_s one schema": 2}
    ours |= {"processes no constraint": 5, "processes 200 schemas": 14, "vllm_masks schemas 3": 10}
    results = {"vllm": theirs, "podllm": ours}
    table = constraints.report(results, tmp_path)
    assert cells(table, "200 schemas") == ["4", "6", "1.5x", "-, -", "-, 14"]
    assert cells(table, "schemas", "3") == ["10", "13", "1.3x"]
    assert constraints.shortfalls(results) == []

    ours |= {"cpu_s 200 schemas": 7, "masks schemas 3": 14, "processes 200 schemas": 15}
    cpu, masks, processes = constraints.shortfalls(results)
    assert ("1.75x" in cpu, "1.40x" in masks, "10 more" in processes) == (True, True, True)


def test_offline_speeds_are_held_against_llm_generate(tmp_path):
    speeds = {"llm": 1000, "generator": 900, "batch": 700}
    table = offline.report({name: {"tokens_per_s": s} for name, s in speeds.items()}, tmp_path)
    assert cells(table, "`Generator.generate`") == ["900", "0.9x"]
    assert cells(table, "`podllm batch`") == ["700", "0.7x"]


def test_an_offline_speed_below_the_target_is_a_shortfall():
    speeds = {"llm": 1000, "generator": 930, "batch": 929}
    (shortfall,) = offline.shortfalls({name: {"tokens_per_s": s} for name, s in speeds.items()})
    assert shortfall.startswith("`podllm batch` does 0.929 of")


def test_the_cost_per_token_is_held_against_the_usual_load(tmp_path):
    _, long, many = scaling.LOADS
    figures = {
        f"{kind} {name} {form} {timer}": 100
        for kind in ("cpu_us", "tokens_per_request", "tokens_per_s")
        for name in scaling.LOADS
        for form in FORMS
        for timer in scaling.TIMERS
    }
    table = scaling.report({"podllm": {**figures, f"cpu_us {long} native on": 150}}, tmp_path)
    assert cells(table, "on", "native", long)[-1] == "1.5x"
    assert cells(table, "on", "native", many)[-1] == "1x"
    assert cells(table, "off", "native", long)[-1] == "1x"


def test_the_sweep_draws_the_chart_that_it_links(tmp_path):
    kinds = ("tokens_per_s", "median_ms")
    figures = {f"{kind} {level}": 100 + level for kind in kinds for level in sweep.LEVELS}
    text = sweep.report({"podllm": figures}, tmp_path)
    (chart,) = tmp_path.iterdir()
    assert f"({chart.name})" in text
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("part", PARTS)
def test_new_figures_replace_only_their_own_section_of_the_page(part):
    page = PAGE.read_text()
    once = replace_section(page, part, "first figures")
    assert replace_section(once, part, "new figures") == once.replace("first fig", "new fig")
    assert once.count("\n## ") == page.count("\n## ")
    assert f"<!-- {part} -->\nfirst figures\n<!-- /{part} -->" in once
