import pytest

from podllm.client.packing import ROWS_PER_JOB, encode, pack_rows

HELLO = [{"role": "user", "content": "Hello"}]


def positions(rows, most_rows=ROWS_PER_JOB):
    packs, refused = pack_rows(rows, most_rows)
    assert not refused
    return [[position for position, _ in pack.rows] for pack in packs]


@pytest.mark.parametrize(
    ("options", "rows_per_job"),
    [
        ({"max_tokens": 16}, 64),
        ({}, 32),
        ({"max_new_tokens": "1024", "num_return_sequences": 4}, 8),
        ({"sampling_params": '{"max_tokens": 1024, "logprobs": 20}'}, 2),
        ({"max_tokens": 100_000}, 1),
    ],
)
def test_jobs_are_sized_by_their_worst_case_output(options, rows_per_job):
    assert len(positions([{"prompt": "x", **options}] * 100)[0]) == rows_per_job


def test_long_prompts_keep_a_job_under_runpods_limit():
    packs, _ = pack_rows([{"prompt": "é" * 500_000, "max_tokens": 1}] * 30, ROWS_PER_JOB)
    assert max(len(encode(pack.job_input())) for pack in packs) < 10_000_000
    assert sum(len(pack.rows) for pack in packs) == 30


def test_only_rows_of_one_kind_with_equal_options_share_a_job():
    rows = [
        {"prompt": "a", "metadata": 1},
        {"prompt": [1, 2]},
        {"messages": HELLO},
        {"prompt": "b", "seed": 1},
        {"prompt": ["c"], "metadata": 2, "stream": True},
        {"messages": [HELLO]},
        {"prompt": [3]},
    ]
    assert positions(rows) == [[0, 4], [1, 6], [2, 5], [3]]


def test_rows_that_together_would_read_as_token_ids_never_share_a_job():
    assert positions([{"prompt": 1}, {"prompt": 2}]) == [[0], [1]]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": ["a", "b"]}, "one prompt"),
        ({"messages": [HELLO, HELLO]}, "one conversation"),
        ({"prompt": b"bytes"}, "JSON"),
        ({"prompt": "a", "temperature": float("nan")}, "temperature"),
    ],
)
def test_a_row_that_cannot_be_sent_is_refused_alone(row, words):
    packs, refused = pack_rows([{"prompt": "a", "temperature": None}, row], ROWS_PER_JOB)
    assert [pack.rows for pack in packs] == [[(0, "a")]]
    assert words in refused[1].message
