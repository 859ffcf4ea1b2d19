"""What is done with a copy that is here already: trusted, fetched again, or refreshed."""

import io
import logging
import os
import zipfile
from dataclasses import replace

import pytest

from podllm.config import Findings
from podllm.models import checksums
from podllm.models.download import fetch
from podllm.models.locate import CacheDirs, keep_found, locate_all
from podllm.models.refs import ModelRef, Role
from podllm.system.processes import in_fork
from tests.models.samples import MODEL, SMALL, WEIGHTS, folder_in, write_files
from tests.support.hub import etag_of, files_of, hub_in_this_process, safetensors

NAME = "model.safetensors"
WANTED = ModelRef(Role.MODEL, "Org/Model", "MODEL_NAME", needs_tokenizer=True)
NEWER = SMALL | {NAME: safetensors(100)}


@pytest.fixture
def hub():
    with hub_in_this_process() as hub:
        hub.commit = hub.publish("Org/Model", MODEL)
        yield hub


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "volume/huggingface-cache/hub"


@pytest.fixture
def find(hub, cache):
    def find(ref=WANTED, **choices):
        findings = Findings()
        found = keep_found(locate_all([ref], CacheDirs([cache], [cache], **choices)), findings)
        findings.raise_errors()
        return found[0]

    return find


@pytest.fixture
def start(find):
    def start(ref=WANTED, **choices):
        found = find(ref, **choices)
        in_fork(lambda: fetch([found]))
        return found

    return start


def without_receipts(cache, commit, files=MODEL):
    """Blobs and links, as release f492ee4 and the hub's own client write them."""
    folder = write_files(cache / "models--Org--Model", {"refs/main": commit.encode()})
    (snapshot := folder / "snapshots" / commit).mkdir(parents=True)
    for name, data in files.items():
        write_files(folder / "blobs", {etag_of(name, data): data})
        (snapshot / name).symlink_to(f"../../blobs/{etag_of(name, data)}")
    return snapshot


def overwrite(path, offset, *, later):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"?")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + later * 10**9))


def make_a_hole(path):
    """What is left when a second Xet download truncates the file that a first is writing."""
    with path.open("wb") as file:
        file.write(WEIGHTS[:100_000])
        file.seek(2_000_000)
        file.write(WEIGHTS[2_000_000:])


def lose_pages(path):
    """What a host's crash leaves of a file that had not all reached the disk."""
    before = path.stat()
    make_a_hole(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("is_older", [False, True])
def test_a_sound_copy_is_used_without_the_hub_or_reading_its_weights(
    hub, cache, start, monkeypatch, caplog, is_older
):
    folder = without_receipts(cache, hub.commit) if is_older else start().folder
    hashed, read = [], checksums.Checksum.read
    monkeypatch.setattr(
        checksums.Checksum, "read", lambda self, path: hashed.append(path.name) or read(self, path)
    )
    hub.requests.clear()
    with caplog.at_level(logging.INFO, "podllm"):
        assert (start().folder, hub.requests, set(hashed)) == (folder, [], set(SMALL))
    assert f"is at commit {hub.commit}" in caplog.text


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (NAME, lambda path: overwrite(path, 5000, later=60)),
        (NAME, lambda path: overwrite(path, 8, later=0)),
        (NAME, lambda path: os.truncate(path, 5000)),
        (NAME, lose_pages),
        (NAME, lambda path: path.resolve().unlink()),
        ("tokenizer.json", lambda path: overwrite(path, 3, later=0)),
    ],
    ids=["written to", "header", "cut short", "crashed", "gone", "small"],
)
def test_a_damaged_file_and_no_other_is_fetched_again(hub, start, name, damage):
    damage(start().folder / name)
    hub.downloads.clear()
    assert (files_of(start().folder), hub.downloaded()) == (MODEL, {name})


def test_zeros_that_a_disk_stores_as_a_hole_are_hashed_only_once(hub, cache, start):
    zeroed = WEIGHTS[:100_000] + bytes(1_900_000) + WEIGHTS[2_000_000:]
    hub.publish("Org/Model", SMALL | {NAME: zeroed})
    lose_pages((folder := start().folder) / NAME)
    hub.downloads.clear()
    assert not checksums.has_receipt(folder, NAME)
    start()
    assert (checksums.has_receipt(folder, NAME), hub.downloads) == (True, [])


def test_weights_that_two_older_workers_spoilt_are_fetched_again(hub, cache, download):
    make_a_hole(without_receipts(cache, hub.commit) / NAME)
    log = download()
    assert (files_of(folder_in(log)), hub.downloaded()) == (MODEL, {NAME})
    assert "does not match its checksum" in log


def test_a_torch_file_that_is_cut_short_is_fetched_again(hub, cache, start):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", WEIGHTS)
    files = SMALL | {"pytorch_model.bin": packed.getvalue()}
    snapshot = without_receipts(cache, hub.publish("Org/Model", files), files)
    os.truncate(snapshot / "pytorch_model.bin", 5000)
    assert files_of(start().folder) == files


def test_verify_finds_damage_that_left_no_trace(hub, cache, download):
    overwrite(without_receipts(cache, hub.commit) / NAME, 5000, later=0)
    assert (files_of(folder_in(download("--verify"))), hub.downloaded()) == (MODEL, {NAME})


def test_weights_that_were_only_touched_are_hashed_once_and_kept(hub, start):
    folder = start().folder
    while checksums.has_receipt(folder, NAME):
        os.utime(folder / NAME)
    hub.requests.clear()
    assert (start().folder, hub.requests) == (folder, [])
    assert checksums.has_receipt(folder, NAME)


def test_a_copy_that_lacks_a_layer_beside_its_weights_does_not_count(hub, start):
    hub.publish("Org/Model", MODEL | {"2_Dense/model.safetensors": safetensors(9)})
    (layer := start().folder / "2_Dense/model.safetensors").unlink()
    start()
    assert layer.read_bytes() == safetensors(9)


def test_a_branch_is_followed_only_when_asked_and_unchanged_files_are_kept(hub, start, download):
    start()
    moved = hub.publish("Org/Model", MODEL | {"config.json": b'{"new": 1}'})
    assert start().commit == hub.commit
    hub.downloads.clear()
    assert folder_in(download(REFRESH_MODEL="true")).name == moved
    assert (start().commit, hub.downloaded()) == (moved, {"config.json"})


def test_the_older_copy_serves_until_the_newer_is_whole(hub, find, start):
    start()
    moved = hub.publish("Org/Model", NEWER)
    assert find(refresh=True).commit == moved
    assert start().commit == hub.commit


def test_a_branch_that_moves_to_a_cached_commit_needs_no_download(hub, start):
    start()
    moved = hub.publish("Org/Model", NEWER)
    start(replace(WANTED, revision=moved))
    hub.requests.clear()
    assert [start(refresh=True).commit, start().commit, len(hub.requests)] == [moved, moved, 1]


def test_a_refresh_never_waits_for_the_hub_nor_asks_about_a_commit(hub, start):
    start()
    hub.limited_for = 300
    found = start(refresh=True)
    assert (found.commit, "REFRESH_MODEL had no effect" in found.warning) == (hub.commit, True)
    assert start(replace(WANTED, revision=hub.commit), refresh=True).warning is None
