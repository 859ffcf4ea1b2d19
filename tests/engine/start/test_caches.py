import os
import tarfile
from pathlib import Path
from unittest import mock

import pytest

from podllm.config import Settings
from podllm.engine.start import caches
from tests.models.samples import write_files


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "_LAST_SAVE_SECONDS", 300)  # The machine may be busy.
    return Settings(model_name="org/model", model_base_path=str(tmp_path / "volume"))


@pytest.fixture
def start(settings, tmp_path):
    """Restores the caches in a new container, and returns Triton's folder there."""

    def restore(container, **chosen):
        for variable in [*caches.FOLDERS, "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"]:
            os.environ.pop(variable, None)
        os.environ["XDG_CACHE_HOME"] = str(tmp_path / container)
        with caches.restoring(settings, chosen):
            return Path(os.environ["TRITON_CACHE_DIR"])

    with mock.patch.dict(os.environ):
        yield restore


def test_a_kernel_compiled_just_before_the_stop_reaches_workers_of_that_kind(settings, start):
    triton = start("first")
    stop = caches.save_in_background(settings)
    write_files(triton, {"late.so": b"kernel"})
    stop()
    assert (start("second") / "late.so").read_bytes() == b"kernel"

    for other in ("_device", "metadata.version"):
        with mock.patch(f"podllm.engine.start.caches.{other}", return_value="other"):
            assert not start(other).exists()


def test_a_tar_archive_of_an_older_podllm_is_neither_read_nor_deleted(settings, start, tmp_path):
    triton = write_files(start("first"), {"new.so": b"kernel"})
    archives = caches._archives(triton.parent, tmp_path / "volume/podllm-cache")
    archives.save()
    (folder,) = tmp_path.glob("volume/podllm-cache/*/*")
    old = Path(f"{folder}.tar")
    with tarfile.open(old, "w") as tar:
        tar.add(triton / "new.so", "triton/old.so")

    write_files(triton, {"newer.so": b"kernel"})
    archives.save()
    assert sorted(os.listdir(start("second"))) == ["new.so", "newer.so"]
    assert old.exists()


def test_a_volume_that_is_no_folder_costs_only_the_cache(settings, start, tmp_path, capfd):
    (tmp_path / "volume").touch()
    write_files(start("first"), {"one.so": b"kernel"})
    stop = caches.save_in_background(settings)
    stop()
    assert "cannot be saved" in "".join(capfd.readouterr())


def test_the_libraries_are_pointed_at_a_local_folder_unless_the_operator_chose(start, tmp_path):
    start("local", TILELANG_CACHE_DIR="/chosen")
    assert "TILELANG_CACHE_DIR" not in os.environ
    for library in ("HUMMING", "QUACK", "CUTE_DSL", "FLASH_ATTENTION_CUTE_DSL"):
        assert os.environ[f"{library}_CACHE_DIR"].startswith(str(tmp_path / "local"))
    assert os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"] == "1"
