import pytest
from hypothesis import given
from hypothesis import strategies as st

from podllm.batch.progress import Progress, new_header, progress_path
from podllm.batch.results import Result
from podllm.errors import InvalidRequest


def result(index):
    return Result(index, {"index": index, "output": ["é"]}, failed=index == 1)


def save(path, indexes, digest="digest", overwrite=False, revisions=(), **options):
    with Progress(path) as progress:
        progress.taken_up = []
        header = new_header(digest, 9, options)
        progress.begin(header, overwrite=overwrite, on_saved=progress.taken_up.append)
        progress.record(dict(revisions))
        for index in indexes:
            progress.save([result(index)])
    return progress


@given(order=st.permutations(range(9)), kept=st.floats(0, 1))
def test_a_file_cut_anywhere_resumes_to_each_row_once_in_order(tmp_path_factory, order, kept):
    path = tmp_path_factory.mktemp("cut") / "out.progress"
    save(path, order)
    whole = path.read_bytes()
    path.write_bytes(cut := whole[: round(len(whole) * kept)])

    assert len(save(path, []).saved) >= cut.count(b"\n") - 1
    progress = save(path, reversed(order))
    assert list(progress.in_order(9)) == [result(index).body for index in range(9)]
    assert sorted(save(path, []).taken_up, key=lambda one: one.index) == [*map(result, range(9))]


def test_a_damaged_line_costs_only_its_own_row(tmp_path):
    path = tmp_path / "out.progress"
    save(path, range(3))
    path.write_bytes(path.read_bytes().replace(b'{"index":1,"failed"', b"\0\xff"))
    saved = save(path, []).saved
    assert [index in saved for index in range(3)] == [True, False, True]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"digest": "other", "n": 1}, "a different input"),
        ({"n": 2, "seed": 0}, "n was 1 and is now 2; seed was unset and is now 0"),
    ],
)
def test_another_batchs_progress_is_kept_unless_overwritten(tmp_path, changed, message):
    path = tmp_path / "out.progress"
    save(path, [0, 1], n=1)
    before = path.read_bytes()
    with pytest.raises(InvalidRequest, match=f"{message}.*--overwrite"):
        save(path, [], **changed)
    save(path, [], overwrite=True, **changed)
    assert path.read_bytes() == before, "a run that answers nothing destroys nothing"

    save(path, [5], overwrite=True, **changed)
    saved = save(path, [], overwrite=True, **changed).saved
    assert (len(saved), 5 in saved) == (1, True)


def test_a_revision_is_recorded_when_it_is_first_known_and_then_holds(tmp_path):
    path = tmp_path / "out.progress"
    save(path, [0])
    save(path, [1], revisions={"model": "a"})
    save(path, [2], revisions={"tokenizer": "t"})
    with pytest.raises(InvalidRequest, match='model was "a" and is now "b"'):
        save(path, [3], revisions={"model": "b"})
    progress = save(path, [], revisions={"model": "a"})
    assert (len(progress.saved), progress.revisions) == (3, {"model": "a", "tokenizer": "t"})
    assert save(path, [0], overwrite=True, n=2).revisions == {}


def test_infinity_is_kept_as_text(tmp_path):
    with Progress(tmp_path / "out.progress") as progress:
        progress.save([Result(0, {"metadata": [float("inf"), -1e999, float("nan")]}, False)])
        assert list(progress.in_order(1)) == [{"metadata": ["Infinity", "-Infinity", None]}]


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "out.progress"
    path.write_text('{"format": "podllm-batch-progress", "version": 3}\nanything\n')
    with pytest.raises(InvalidRequest, match="version 3, which needs a newer podllm"):
        save(path, [])
    assert path.read_text().endswith("anything\n")


def test_a_second_run_on_the_same_output_is_refused(tmp_path):
    path = tmp_path / "out.progress"
    with Progress(path):
        with pytest.raises(InvalidRequest, match="Another podllm batch"):
            save(path, [])
        assert path.exists()
    assert not path.exists()


def test_progress_that_was_kept_beside_a_link_is_found(tmp_path):
    (link := tmp_path / "link.jsonl").symlink_to("out.jsonl")
    save(tmp_path / "link.jsonl.progress", [0, 1])
    assert len(save(progress_path(link), []).saved) == 2
