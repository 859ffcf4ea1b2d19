import os
from dataclasses import replace

import pytest

from podllm import InvalidRequest, ServerError
from podllm.config import Config, Findings
from podllm.models.adapter_copy import NO_ROOM, AdapterCopy
from podllm.models.adapter_sources import AdapterSources
from tests.support.adapters import make_adapter
from tests.support.hub import files_of, safetensors

ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": safetensors(5000)}


def test_a_single_repository_is_not_a_source():
    Config({"LORA_SOURCES": "org/sql"}, findings := Findings())
    assert "LORA_MODULES" in findings.errors[0]


def test_only_the_owners_repositories_are_on_the_hub():
    sources = AdapterSources([], ["Acme"])
    others = ["acme", "acme/", "acme2/a", "acme/a/b", "acme/../b/c", "acme/..", "acme/a--b"]
    others += ["acme/a\n", "acme/a?b", "acme/%2e", "hf.co/acme/a", "/acme/a"]
    assert list(filter(sources.on_hub, ["acme/sql-1.5", *others])) == ["acme/sql-1.5"]


def test_no_name_or_link_leads_out_of_the_folders(tmp_path):
    inside, outside = tmp_path / "adapters", make_adapter(tmp_path / "adapters-private")
    make_adapter(inside / "v2")
    (inside / "latest").symlink_to("v2")
    (inside / "away").symlink_to(outside)
    (inside / "loop").symlink_to("loop")
    for name, make in (("leak", lambda at: at.symlink_to(outside / at.name)), ("pipe", os.mkfifo)):
        weights = make_adapter(inside / name) / "adapter_model.safetensors"
        weights.unlink()
        make(weights)
    (tmp_path / "mount").symlink_to(inside)
    sources = AdapterSources([tmp_path / "mount"], [])
    others = ["away", "leak", "pipe", "loop", str(outside), "../adapters-private", "v2/../v2"]
    others += ["v2\0", "\ud800", "v" * 300, "v/" * 100_000]
    assert list(filter(sources.files, ["v2", "latest", *others])) == ["v2", "latest"]


@pytest.fixture
def copy(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    hub.publish("org/sql", ADAPTER | {"optimizer.pt": b"1", "tokenizer.json": b"{}"})
    (target := tmp_path / "target").mkdir()
    return AdapterCopy("org/sql", None, [], str(target), 10**18)


async def test_a_download_is_verified_and_leaves_only_the_two_files(copy, hub):
    hub.spoilt_downloads = 1
    await copy.make()
    assert files_of(copy.target) == ADAPTER


async def test_a_cached_copy_spares_the_hub(copy, hub, tmp_path):
    (snapshot := tmp_path / "models--org--sql/snapshots/abc").mkdir(parents=True)
    for name, content in ADAPTER.items():
        (snapshot / name).write_bytes(content)
    await replace(copy, caches=[str(tmp_path)]).make()
    assert (files_of(copy.target), hub.requests) == (ADAPTER, [])


async def test_what_is_too_large_is_not_downloaded(copy, hub):
    with pytest.raises(InvalidRequest, match="MAX_ADAPTER_BYTES"):
        await replace(copy, max_bytes=1000).make()
    hub.repositories["org/sql"].claimed_sizes["adapter_model.safetensors"] = 10**17
    with pytest.raises(ServerError, match="does not fit") as failure:
        await copy.make()
    assert (failure.value.code, hub.downloads) == (NO_ROOM, [])


async def test_an_outage_is_worth_a_retry(copy, hub):
    hub.limited_for = 200
    with pytest.raises(ServerError, match="429"):
        await copy.make()
