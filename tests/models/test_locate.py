import json
import shutil

import pytest

from podllm.config import Config
from podllm.models import cache, locate
from podllm.models.refs import ModelRef, Role
from tests.models.samples import MODEL, SMALL, WEIGHTS, folder_in, write_files
from tests.support.hub import TOKEN, files_of, safetensors

COMMIT = "c0ffee" * 6 + "c0de"
INDEX = b'{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}'
WANTED = ModelRef(Role.MODEL, "Org/Model", "MODEL_NAME", needs_tokenizer=True)


def put_in_cache(folder, files=MODEL, name="models--Org--Model", ref="main"):
    if ref:
        write_files(folder / name, {f"refs/{ref}": COMMIT.encode()})
    return write_files(folder / name / "snapshots" / COMMIT, files)


def test_places_are_searched_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(locate, "RUNPOD_VOLUME", str(tmp_path / "runpod"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "usual"))
    monkeypatch.chdir(tmp_path)
    environ = {"BAKED_MODEL_PATH": "image", "MODEL_BASE_PATH": "base", "DOWNLOAD_DIR": "chosen"}
    places = locate.CacheDirs.of(Config(environ).settings, environ["DOWNLOAD_DIR"])
    caches = ["runpod/huggingface-cache/hub", "base/huggingface-cache/hub", "base", "chosen"]
    copies = [write_files(tmp_path / "Org/Model", MODEL)]
    copies += [put_in_cache(tmp_path / name) for name in ("image", *caches, "usual")]
    for copy in copies:
        assert locate.locate_all([WANTED], places)[0].folder == copy
        shutil.rmtree(copy)


@pytest.mark.parametrize("ref", ["main", None])
def test_runpods_lower_cased_cache_serves_while_the_hub_is_down(hub, download, tmp_path, ref):
    copy = put_in_cache(tmp_path / "volume/huggingface-cache/hub", MODEL, "models--org--model", ref)
    hub.outage = 504
    assert folder_in(download()) == copy
    assert hub.requests == []


@pytest.mark.parametrize(
    "files",
    [
        SMALL,
        SMALL | {"model.safetensors": WEIGHTS[:-1]},
        SMALL | {"model-00001-of-00002.safetensors": WEIGHTS},
        SMALL | {"a.safetensors": WEIGHTS} | {"model.safetensors.index.json": INDEX},
        {"config.json": b"{}", "model.safetensors": WEIGHTS},
        {"tokenizer.json": b"{}", "model.safetensors": WEIGHTS},
    ],
    ids=["no weights", "cut short", "a shard", "an indexed shard", "no tokenizer", "no config"],
)
def test_a_partial_copy_does_not_count(tmp_path, files):
    put_in_cache(tmp_path, files)
    assert cache.find_whole_copy(tmp_path, WANTED) is None


def test_a_copy_without_the_template_that_its_listing_names_does_not_count(tmp_path):
    snapshot = put_in_cache(tmp_path)
    listing = json.dumps({"files": dict.fromkeys([*MODEL, "chat_template.jinja", "README.md"])})
    write_files(snapshot.parents[1], {f"trees/{COMMIT}.json": listing.encode()})
    assert cache.find_whole_copy(tmp_path, WANTED) is None
    write_files(snapshot, {"chat_template.jinja": b"{{ messages }}"})
    assert cache.find_whole_copy(tmp_path, WANTED) == snapshot


def test_only_what_will_be_loaded_is_fetched_and_only_once(hub, download, tmp_path):
    index = json.dumps({"weight_map": {"w": "model.safetensors"}}).encode()
    needed = MODEL | {"model.safetensors.index.json": index}
    unneeded = [
        "pytorch_model.bin",
        "old.safetensors",
        "original/a.pth",
        "onnx/config.json",
        "a.png",
    ]
    hub.publish("Org/Model", needed | dict.fromkeys(unneeded, b"unneeded"))
    folder = folder_in(download())
    assert folder.is_relative_to(tmp_path / "volume/huggingface-cache/hub")
    assert (files_of(folder), hub.downloaded()) == (needed, set(needed))
    hub.requests.clear()
    assert (folder_in(download()), hub.requests) == (folder, [])


def test_each_repository_resolves_its_own_revision(hub, download):
    adapter = {"adapter_config.json": b'{"r": 8}', "adapter_model.safetensors": safetensors(9)}
    draft = {"config.json": b'{"draft": 1}', "model.safetensors": safetensors(8)}
    hub.publish("Org/Model", SMALL)
    hub.publish("Org/Model", MODEL, ref="refs/pr/1")
    hub.publish("org/words", {"tokenizer.json": b"[]", "model.safetensors": safetensors(7)})
    hub.publish("org/adapter", adapter)
    hub.publish("org/draft", draft)
    log = download(
        MODEL_REVISION="refs/pr/1",
        TOKENIZER_NAME="org/words",
        LORA_MODULES="sql=org/adapter",
        SPECULATIVE_MODEL="org/draft",
    )
    fetched = [
        files_of(folder_in(log, role)) for role in ("model", "tokenizer", "adapter", "draft")
    ]
    assert fetched == [MODEL, {"tokenizer.json": b"[]"}, adapter, draft]


def test_a_copy_of_one_revision_is_not_taken_for_another(hub, download):
    old = hub.publish("Org/Model", MODEL)
    new = hub.publish("Org/Model", MODEL | {"config.json": b'{"new": 1}'})
    assert folder_in(download(MODEL_REVISION=old)).name == old
    assert folder_in(download(MODEL_NAME="https://huggingface.co/Org/Model")).name == new


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"MODEL_NAME": "Org/Modle"}, ["MODEL_NAME", "not found", "spelling"]),
        ({"MODEL_NAME": "org/gated"}, ["is gated", "set HF_TOKEN"]),
        ({"MODEL_NAME": "org/gated", "HF_TOKEN": "expired-token"}, ["HF_TOKEN is valid"]),
        ({"MODEL_REVISION": "v9"}, ["no revision 'v9'", "MODEL_REVISION"]),
        ({"TOKENIZER_REVISION": "v9"}, ["no revision 'v9'", "TOKENIZER_REVISION"]),
        ({"MODEL_NAME": "org/a b"}, ["MODEL_NAME", "org/name"]),
        ({"MODEL_NAME": "org/huge"}, ["1.0 PB of disk", "MODEL_BASE_PATH"]),
        ({"MODEL_NAME": "org/adapter"}, ["is a LoRA adapter", "LORA_MODULES"]),
        ({"MODEL_NAME": "org/onnx"}, ["has no weights", "LOAD_FORMAT"]),
        ({"MODEL_NAME": "/no/model", "LORA_MODULES": "a=org/none"}, ["/no/model", "org/none"]),
        ({"HF_HUB_OFFLINE": "1"}, ["HF_HUB_OFFLINE"]),
    ],
)
def test_a_mistake_is_named_before_any_weights_are_fetched(hub, download, variables, words):
    hub.publish("Org/Model", MODEL)
    hub.publish("org/gated", MODEL, access="gated")
    hub.publish("org/huge", MODEL, claimed_sizes={"model.safetensors": 10**15})
    hub.publish("org/adapter", {"adapter_config.json": b"{}", "adapter_model.bin": b"1"})
    hub.publish("org/onnx", SMALL | {"model.onnx": b"1"})
    log = download(code=2, **variables)
    assert [word for word in words if word not in log] == [], log
    assert "model.safetensors" not in hub.downloaded()


@pytest.mark.parametrize("access", ["gated", "private"])
def test_a_token_opens_a_closed_model(hub, download, access):
    hub.publish("Org/Model", MODEL, access=access)
    assert files_of(folder_in(download(HF_TOKEN=f' "{TOKEN}" '))) == MODEL


@pytest.mark.parametrize("status", [429, 504])
def test_an_outage_is_not_called_a_typo(hub, download, status):
    hub.outage = status
    log = download(code=2, STARTUP_TIMEOUT=1)
    assert f"HTTP {status}). This is an outage" in log
    assert "spelling" not in log
    assert len(hub.requests) > 1


def test_a_volume_that_cannot_be_written_only_costs_a_warning(hub, download, tmp_path):
    hub.publish("Org/Model", MODEL)
    (tmp_path / "volume").touch()  # Permissions would not stop root.
    log = download()
    assert "is read-only or too full" in log
    assert folder_in(log).is_relative_to(tmp_path / "home/hub")


def test_a_folder_of_git_pointers_is_called_incomplete(download, tmp_path):
    folder = write_files(tmp_path / "clone", SMALL | {"model.safetensors": b"version 1\noid 2\n"})
    assert "git lfs pull" in download(code=2, MODEL_NAME=folder)


def test_a_baked_model_is_found_with_no_settings_and_no_hub(hub, download, tmp_path):
    hub.publish("Org/Model", MODEL, ref="v1", access="private")
    download(MODEL_REVISION="v1", HF_TOKEN=TOKEN)  # A copy on the volume must not satisfy it.
    folder = folder_in(download("--bake", MODEL_REVISION="v1", HF_TOKEN=TOKEN))
    assert folder.is_relative_to(tmp_path / "image")
    assert TOKEN not in (tmp_path / "image/settings.json").read_text()

    hub.outage = 504
    assert folder_in(download(MODEL_NAME="")) == folder
    other = {"BAKED_MODEL_PATH": str(tmp_path / "image"), "MODEL_NAME": "org/other"}
    assert Config(other).text("revision") is None


def test_a_model_baked_under_the_home_folder_is_found(hub, download, tmp_path):
    hub.publish("Org/Model", MODEL)
    place = {"BAKED_MODEL_PATH": "~/baked", "HOME": tmp_path}
    folder = folder_in(download("--bake", **place))
    assert folder.is_relative_to(tmp_path / "baked")
    assert folder_in(download(MODEL_NAME="", **place)) == folder


@pytest.mark.parametrize("record", [b'{"model": "Org/Model", "revi', b"[]", b"{}"])
def test_a_damaged_record_does_not_serve_another_revision(hub, download, tmp_path, record):
    hub.publish("Org/Model", MODEL)
    write_files(tmp_path / "image", {"settings.json": record})
    assert "settings.json, the baked model's record, cannot be read" in download(code=2)


@pytest.mark.parametrize("switch", ["1", "yes", "On"])
def test_a_model_on_modelscope_is_not_looked_for_on_the_hub(hub, download, switch):
    hub.publish("Org/Model", MODEL)
    assert "only vLLM itself fetches" in download(code=2, VLLM_USE_MODELSCOPE=switch)
    assert hub.requests == []


def test_a_rate_limit_is_waited_out_as_the_hub_asks(hub, download):
    hub.publish("Org/Model", MODEL)
    hub.limited_for = 4
    assert "HTTP 429. Waiting 4 s" in download()
    assert hub.requests.count("/api/models/Org/Model") == 2


def test_a_wait_that_the_start_cannot_afford_fails_it_at_once(hub, download):
    hub.limited_for = 300
    assert "asks for a wait of 300 s" in download(code=2, STARTUP_TIMEOUT=200)
    assert len(hub.requests) == 1
