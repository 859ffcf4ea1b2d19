"""Pictures and recordings in rows."""

import base64
import hashlib
import json

import pyarrow
import pytest
from pyarrow import parquet

from podllm.batch.reading.data_set import DataSet
from podllm.batch.reading.records import RowReader
from podllm.batch.reading.template import Template
from podllm.errors import InvalidRequest
from tests.support.media import picture, silence

RED, BLUE, SOUND = picture("red"), picture("blue"), silence()
ENCODED = base64.b64encode(RED).decode()


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for name, content in {"red.png": RED, "my blue.png": BLUE, "a.wav": SOUND}.items():
        (tmp_path / "data" / name).write_bytes(content)
    return tmp_path / "data"


@pytest.fixture
def data(folder):
    def data(*records, template=None, **reading):
        try:
            (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
        except TypeError:
            parquet.write_table(pyarrow.Table.from_pylist(records), path := folder / "rows.parquet")
        return DataSet(path, RowReader(template=template and Template.read(template), **reading))

    return data


def sent(data_set):
    """The content of the one row's last turn. What its result repeats must hold no media."""
    row = data_set.survey().example
    row.load_media()
    assert ENCODED[:40] not in json.dumps([row.input, row.metadata])
    return row.fields.get("audio") or row.fields["messages"][-1]["content"]


@pytest.mark.parametrize(
    "cell",
    [
        "red.png",
        ["./red.png"],
        RED,
        {"bytes": RED, "path": "gone.png"},
        ENCODED,
        f"data:image/png;base64,{ENCODED}",
    ],
    ids=["path", "list", "bytes", "stored", "base64", "data-url"],
)
def test_a_picture_is_sent_with_its_question_and_where_a_template_names_it(data, cell):
    record = {"question": "What?", "image": cell}
    assert sent(data(record)) == [RED, text("What?")]
    assert sent(data(record, template="Look: {image} {question}")) == [
        *(text("Look:"), RED, text("What?"))
    ]
    assert data(record, column="question").survey().example.input == "What?"


def test_a_result_names_a_picture_by_its_path_or_its_hash(data):
    by_path, by_hash = data({"image": "red.png"}, {"image": ENCODED}).rows()
    assert by_path.input[0]["content"] == [{"type": "image", "path": "red.png"}]
    assert by_hash.input[0]["content"][0]["sha256"] == hashlib.sha256(RED).hexdigest()


@pytest.mark.parametrize(
    "content",
    ["<image>or<image>", [{"type": "image", "text": None}, text("or"), {"type": "image"}]],
)
def test_pictures_go_where_a_conversation_marks_their_places(data, content):
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": "Red"}]
    assert sent(data({"messages": messages, "images": ["red.png", "my blue.png"]})) == [
        *(RED, text("or"), BLUE)
    ]
    with pytest.raises(InvalidRequest, match="2 places for media, and the row 1"):
        data({"messages": messages, "images": ["red.png"]}).survey()


def test_a_conversations_own_picture_is_sent_and_not_repeated(data):
    content = [{"type": "image", "image": "red.png"}]
    assert sent(data({"messages": [{"role": "user", "content": content}]})) == [RED]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("image_url", {"url": f"data:image/png;base64,{ENCODED}", "detail": "low"}),
        ("video_url", {"url": f"data:video/jpeg;base64,{ENCODED},{ENCODED}"}),
        ("input_audio", {"data": "Rk9STQAA" * 200, "format": "aiff"}),
    ],
    ids=["detail", "frames", "format"],
)
def test_a_part_in_openais_form_is_sent_as_it_is_written_and_not_repeated(data, name, value):
    content = [{"type": name, name: value}]
    assert sent(data({"messages": [{"role": "user", "content": content}]})) == content


def test_a_row_that_lacks_the_picture_which_it_marks_fails(data):
    lacking, plain = data(*({"question": q, "image": None} for q in ("<image> Hue?", "Hi"))).rows()
    assert "has a place for media, and the row has none" in lacking.problem
    assert (plain.problem, plain.input) == (None, "Hi")


def test_a_url_is_left_for_the_worker_to_fetch(data):
    part = {"type": "image_url", "image_url": {"url": "https://pictures.test/1"}}
    assert sent(data({"image_url": "https://pictures.test/1"})) == [part]


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"image": "red.png", "text": "A flag"}, '"{image} {text}".*--column "image"'),
        ({"audio": "a.wav", "text": "Hush"}, '"{audio} {text}".*--column "audio"'),
        ({"image": "red.png", "query": "Hue?"}, '"{image} {query}"'),
        ({"prompt": "Hue?", "scan": "red.png"}, '"{prompt} {scan}"'),
        ({"prompt": "Hue?", "image_1": "red.png", "image_2": "red.png"}, "{image_2} {prompt}"),
        (
            {"question": "Hue?", "options": ["red"], "image_1": "red.png", "image_2": None},
            '"{image_1} {image_2} {question} {options}"',
        ),
        ({"file_name": "red.png", "question": "Hue?", "hint": "Warm"}, '"{file_name} {question}'),
    ],
)
def test_media_that_may_or_may_not_belong_stops_the_batch(data, record, flags):
    with pytest.raises(InvalidRequest, match=flags):
        data(record).survey()


def test_a_recording_alone_is_transcribed_and_with_words_is_a_turn(data):
    record = {"audio": "a.wav", "sentence": "Not a word was said."}
    assert sent(data(record)) == sent(data(record, column="audio")) == SOUND
    assert sent(data(record, template="{audio} Who?")) == [SOUND, text("Who?")]
    assert sent(data(record, system="Sum up")) == [SOUND]


def test_a_sentence_that_ends_with_a_files_name_is_text(data):
    (row,) = data({"body": "Open red.png"}, template="{body}").rows()
    assert row.input == "Open red.png"


def test_media_cannot_be_embedded(data):
    with pytest.raises(InvalidRequest, match="--embed needs a text"):
        data({"audio": "a.wav"}, texts_only=True).survey()


def test_a_path_reads_nothing_outside_its_files_folder(data, folder, tmp_path):
    (outside := tmp_path / "private.png").write_bytes(BLUE)
    (folder / "link.png").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    paths = ["../private.png", "..\\private.png", str(outside), f"file://{outside}"]
    paths += ["link.png", "up/private.png"]
    records = [{"image": path} for path in paths]
    records += [{"image": {"bytes": None, "path": path}} for path in paths]
    records += [[{"role": "user", "content": [{"type": "image", "path": p}]}] for p in paths]
    assert all("is not a path inside" in row.problem for row in data(*records).rows())
    assert sent(data({"image": str(folder / "red.png")})) == [RED]


def test_a_missing_picture_fails_its_row_also_if_it_goes_later(data, folder):
    missing, later = data({"image": "none.png"}, {"image": "red.png"}).rows()
    assert 'there is no file "none.png"' in missing.problem
    assert "write {image:text} in a --template" in missing.problem
    (folder / "red.png").unlink()
    later.load_media()
    assert "red.png cannot be read" in later.problem


def test_a_folder_of_pictures_has_a_row_for_each(tmp_path):
    for name in ("b/train 1.PNG", "a/test 2.png", "README.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(RED)
    data = DataSet(tmp_path, RowReader(template=Template.read("{image} Hue?")))
    assert [row.id for row in data.rows()] == ["a/test 2.png", "b/train 1.PNG"]
    assert sent(data) == [RED, text("Hue?")]
    before = data.survey().digest
    (tmp_path / "a/test 2.png").write_bytes(picture(side=64))
    assert data.survey().digest != before


def test_a_named_picture_may_be_a_link_and_its_id_is_the_path_as_given(folder, tmp_path):
    (link := tmp_path / "links/a.png").parent.mkdir()
    link.symlink_to(folder / "red.png")
    assert [row.id for row in DataSet(link).rows()] == [str(link)]
    assert sent(DataSet(link)) == [RED]
    with pytest.raises(InvalidRequest, match="is not a path inside"):
        DataSet(link.parent).survey()


def test_a_folders_metadata_file_says_which_pictures_are_rows(folder):
    (folder / "metadata.csv").write_text("file_name,question\nmy blue.png,Hue?\n")
    assert sent(DataSet(folder)) == [BLUE, text("Hue?")]


def test_pictures_with_a_text_beside_each_are_not_taken_for_texts(folder):
    (folder / "red.txt").write_text("A flag")
    with pytest.raises(InvalidRequest, match="holds both texts and media"):
        DataSet(folder)
