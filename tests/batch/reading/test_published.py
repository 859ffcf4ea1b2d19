"""Data sets in the hub's layout, read by the `datasets` library from a folder or a stand-in hub."""

import io
import json
import socket
import sys
import zipfile
from pathlib import Path

import datasets
import pyarrow
import pytest
from huggingface_hub import snapshot_download
from pyarrow import parquet

from podllm.batch.reading.data_set import DataSet
from podllm.errors import InvalidRequest, PodllmError
from tests.support.hub import hub_in_this_process
from tests.support.media import picture, silence

RED, SOUND = picture(), silence()
ADDRESS = "hf://datasets/acme/fish"


def table(**columns):
    parquet.write_table(pyarrow.table(columns), data := io.BytesIO())
    return data.getvalue()


def card(**subsets):
    configs = [{"config_name": name, "data_files": files} for name, files in subsets.items()]
    return f"---\nconfigs: {json.dumps(configs)}\n---\n# Fish\n".encode()


def splits(folder):
    return [{"split": name, "path": f"{folder}/{name}-*"} for name in ("train", "test")]


FISH = {
    "README.md": card(sea=splits("sea"), lake=splits("lake")),
    **{
        f"{subset}/{split}-0000{shard}.parquet": table(text=[f"{subset} {split} {shard}"])
        for subset in ("sea", "lake")
        for split in ("train", "test")
        for shard in range(2)
    },
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The stand-in, which must be the only host that anything tries to reach."""
    dialled, resolve = set(), socket.getaddrinfo

    def only_loopback(host, *rest, **named):
        dialled.add(host)
        if host != "127.0.0.1":
            raise socket.gaierror(f"{host} is not the stand-in")
        return resolve(host, *rest, **named)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
        monkeypatch.delenv(name, raising=False)
    with hub_in_this_process() as hub:
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        yield hub
    assert dialled <= {"127.0.0.1"}
    assert not [path for path in hub.requests if "telemetry" in path]


@pytest.fixture(params=["hub", "folder"])
def publish(request, hub, tmp_path):
    def publish(files):
        if request.param == "hub":
            hub.publish("datasets/acme/fish", files)
            return [ADDRESS]
        for name, content in {"README.md": card(default="**"), **files}.items():
            (tmp_path / "fish" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "fish" / name).write_bytes(content)
        return [str(tmp_path / "fish")]

    return publish


def prompts(inputs, **choice):
    return [row.input for row in DataSet(inputs, **choice).rows()]


def test_one_split_of_one_subset_is_read_and_neither_is_guessed(publish):
    fish = publish(FISH)
    assert prompts(fish, subset="lake", split="test") == ["lake test 0", "lake test 1"]
    with pytest.raises(InvalidRequest, match=r"subsets 'sea', 'lake'. Choose one with --subset"):
        prompts(fish, split="test")
    with pytest.raises(InvalidRequest, match=r"splits 'test', 'train'. Choose one with --split"):
        prompts(fish, subset="sea")


def test_the_commit_holds_while_the_branch_moves(hub):
    first = hub.publish("datasets/acme/fish", {"train.jsonl": b'{"text": "old"}'})
    data = DataSet([ADDRESS])
    hub.publish("datasets/acme/fish", {"train.jsonl": b'{"text": "new"}'})
    assert (data.commit, [row.input for row in data.rows()]) == (first, ["old"])
    assert prompts([ADDRESS], commit=first) == prompts([f"{ADDRESS}@{first}"]) == ["old"]
    assert prompts([f"{ADDRESS}/train.jsonl"]) == ["new"]
    assert DataSet([ADDRESS]).survey().digest != data.survey().digest


def test_a_limit_fetches_only_the_first_files(hub):
    shards = {f"data/train-0000{n}-of-00003.parquet": table(text=["a"] * 99) for n in range(3)}
    hub.publish("datasets/acme/fish", shards)
    assert DataSet([ADDRESS], limit=5).survey().rows == 5
    assert hub.downloaded() == {"data/train-00000-of-00003.parquet"}


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://datasets/acme/none", "data set 'acme/none' .* was not found on the hub"),
        (f"{ADDRESS}@v9", "has no revision 'v9'"),
        ("hf://acme/fish", "must have the form hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_address_says_what_is_wrong(hub, address, message):
    hub.publish("datasets/acme/fish", FISH)
    with pytest.raises(PodllmError, match=message):
        DataSet([address])


def test_a_cards_choice_of_parquet_columns_is_kept(publish):
    chosen = b"---\nconfigs: [{config_name: a, data_files: '*.parquet', columns: [text]}]\n---\n"
    files = {"README.md": chosen, "rows.parquet": table(text=["a"], context=["b"])}
    assert prompts(publish(files)) == ["a"]


def test_a_tables_text_is_not_taken_for_numbers_or_gaps(publish):
    assert prompts(publish({"rows.csv": b"id,text\n1,007\n2,None\n"})) == ["007", "None"]


def test_turns_of_different_shapes_keep_their_values(publish):
    chats = [[{"role": "user", "content": c}] for c in ("Hi", [{"type": "text", "text": "Ho"}])]
    lines = "\n".join(json.dumps({"messages": chat}) for chat in chats)
    assert prompts(publish({"rows.jsonl": lines.encode()})) == chats


def zipped(name, content):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return data.getvalue()


@pytest.mark.parametrize(
    "files",
    [
        {"rows.parquet": table(audio=[{"bytes": SOUND, "path": "a.wav"}])},
        {"a.wav": SOUND},
        {"a.wav": SOUND, "metadata.csv": b"file_name,speaker\na.wav,7\n"},
        {"all.zip": zipped("a.wav", SOUND)},
    ],
    ids=["parquet", "files", "metadata", "zip"],
)
def test_media_is_sent_as_it_is_stored(publish, files, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchcodec.encoders", None)  # The extra does not bring it.
    (row,) = DataSet(publish(files)).rows()
    row.load_media()
    assert (row.problem, row.fields) == (None, {"audio": SOUND})


def test_a_rows_path_reads_nothing_outside_the_data_set(publish, tmp_path):
    (private := tmp_path / "private.png").write_bytes(RED)
    paths = [str(private), "../private.png", f"file://{private}", f"zip://a.png::{private}"]
    paths += ["hf://datasets/acme/other/a.png", f"a.png::file://{private}"]
    cells = pyarrow.array([{"bytes": None, "path": path} for path in paths], datasets.Image()())
    rows = list(DataSet(publish({"rows.parquet": table(image=cells)})).rows())
    assert ["is not a path inside" in row.problem for row in rows] == [True] * len(paths)


@pytest.mark.parametrize("pattern", ["{}/private.txt", "../private.txt", "file://{}/private.txt"])
def test_a_card_reads_nothing_outside_the_data_set(publish, tmp_path, pattern):
    (tmp_path / "private.txt").write_text("secret")
    fish = publish({"README.md": card(default=pattern.format(tmp_path)), "a.txt": b"a"})
    with pytest.raises(InvalidRequest, match="is not a path inside"):
        prompts(fish)


def test_a_snapshot_in_the_hubs_cache_is_read_through_its_links_and_no_further(hub, tmp_path):
    rows = b'{"image": "red.png"}\n{"image": "../../blobs/other.png"}\n{"image": "out.png"}'
    files = {"README.md": card(default="*.jsonl"), "rows.jsonl": rows, "red.png": RED}
    hub.publish("datasets/acme/fish", files)
    folder = Path(snapshot_download("acme/fish", repo_type="dataset", cache_dir=tmp_path))
    for path in (folder / "../../blobs/other.png", private := tmp_path / "private.png"):
        path.write_bytes(RED)
    (folder / "out.png").symlink_to(private)
    assert (folder / "red.png").is_symlink()
    linked, *outside = DataSet(folder).rows()
    linked.load_media()
    assert linked.fields["messages"][0]["content"] == [RED]
    assert ["is not a path inside" in row.problem for row in outside] == [True, True]


def test_a_saved_data_sets_list_of_splits_opens_nothing_outside(tmp_path):
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["../other"]}')
    with pytest.raises(InvalidRequest, match=r'" is not a path inside'):
        prompts(tmp_path)


@pytest.mark.parametrize(
    ("line", "field"),
    [
        ({"prompt": "Hi", "max_tokens": 3}, "max_tokens"),
        ({"custom_id": "a", "body": {"prompt": "Hi"}}, "route"),
    ],
)
def test_json_lines_keep_their_meaning_in_a_data_set(publish, line, field):
    (row,) = DataSet(publish({"rows.jsonl": json.dumps(line).encode()})).rows()
    assert field in row.fields


def test_arrow_files_are_read_as_the_library_saved_them(tmp_path):
    parts = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("easy", "hard")}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    with pytest.raises(InvalidRequest, match="splits 'easy', 'hard'"):
        prompts(tmp_path)
    assert prompts(tmp_path, split="hard") == prompts(tmp_path / "hard") == ["hard"]
    assert prompts(next(tmp_path.glob("easy/*.arrow"))) == ["easy"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InvalidRequest, match=r"install podllm.datasets"):
        DataSet([ADDRESS])
