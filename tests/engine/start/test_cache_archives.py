import errno
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from podllm.engine.start import cache_archives
from podllm.engine.start.cache_archives import CacheArchives
from tests.models.samples import write_files

KERNELS = {"triton/one.so": b"1" * 20_000, "two.so": b"2" * 20_000}
THIRD = {"three.so": b"3"}


@pytest.fixture
def volume(tmp_path, monkeypatch):
    """As strict as RunPod's global volumes."""
    folder = tmp_path / "volume"

    def refusing(call):
        def checked(*arguments, **options):
            if any(str(argument).startswith(str(folder)) for argument in arguments):
                raise OSError(errno.ENOTSUP, "Operation not supported")
            return call(*arguments, **options)

        return checked

    for name in ("rename", "replace", "link", "symlink", "chmod", "utime"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    return folder


@pytest.fixture
def worker(tmp_path, volume):
    """Makes a container's local folder, with these files, and its view of the volume."""

    def make(name, files=None):
        local = write_files(tmp_path / name / "cache", files or {})
        return local, CacheArchives(local, volume)

    return make


@pytest.fixture
def restored(worker, tmp_path):
    """What a new container gets."""

    def restore():
        local, archives = worker("new")
        archives.restore()
        files = [path for path in local.rglob("*") if path.is_file()]
        found = {str(path.relative_to(local)): path.read_bytes() for path in files}
        shutil.rmtree(local.parent, ignore_errors=True)
        return found

    return restore


@pytest.fixture
def archive(worker, volume):
    worker("first", KERNELS)[1].save()
    (only,) = volume.iterdir()
    return only


def test_the_next_worker_gets_the_cache_and_adds_to_it(archive, worker, volume, restored):
    local, archives = worker("second")
    archives.restore()
    archives.save()
    write_files(local, {"jit.log": b"loaded", "one.lock": b"", "two.so": KERNELS["two.so"]})
    archives.save()
    assert list(volume.iterdir()) == [archive]

    write_files(local, THIRD)
    archives.save()
    assert restored() == KERNELS | THIRD
    assert not archive.exists()


def test_a_file_that_was_rebuilt_under_its_old_name_is_saved(archive, worker, restored):
    local, archives = worker("second")
    archives.restore()
    write_files(local, {"two.so": b"r" * 20_000})
    archives.save()
    assert restored()["two.so"] == b"r" * 20_000


def test_files_keep_their_nanoseconds_and_modes(worker):
    local, archives = worker("first", KERNELS)
    os.utime(local / "two.so", ns=(0, 1_790_000_000_123_456_789))
    (local / "two.so").chmod(0o750)
    archives.save()
    local, archives = worker("second")
    archives.restore()
    found = (local / "two.so").stat()
    assert (found.st_mtime_ns, found.st_mode & 0o777) == (1_790_000_000_123_456_789, 0o750)


def test_ninja_rebuilds_nothing_after_a_restore(worker):
    """FlashInfer runs ninja at every start, which keeps each object's time beside its headers."""
    rule = "rule cc\n command = touch $out; echo $out: > $out.d\n depfile = $out.d\n deps = gcc\n"
    objects = "".join(f"build {number}.o: cc\n" for number in range(20))
    local, archives = worker("first", {"build.ninja": (rule + objects).encode()})
    ninja = [Path(sys.executable).with_name("ninja"), "-C", local]
    subprocess.run(ninja, check=True)
    archives.save()
    shutil.rmtree(local)
    archives.restore()
    assert "no work to do" in subprocess.check_output(ninja, text=True)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:30_000], id="cut"),
        pytest.param(lambda data: data[:30_000] + bytes(100) + data[30_100:], id="hole"),
    ],
)
def test_a_damaged_archive_gives_nothing_and_is_replaced(archive, worker, restored, damage):
    archive.write_bytes(damage(archive.read_bytes()))
    assert restored() == {}
    worker("second", KERNELS)[1].save()
    assert restored() == KERNELS
    assert not archive.exists()


def test_others_start_and_save_while_one_worker_writes(archive, worker, volume, restored):
    def copy_slowly(source, target):
        data = Path(source).read_bytes()
        with mock.patch("shutil.copyfile", copyfile), open(target, "wb", buffering=0) as written:
            written.write(data[:30_000])
            assert restored() == KERNELS
            worker("quick", KERNELS | THIRD)[1].save()
            written.write(data[30_000:])

    copyfile = shutil.copyfile
    with mock.patch("shutil.copyfile", copy_slowly):
        worker("slow", KERNELS | {"four.so": b"4"})[1].save()
    assert restored() == KERNELS | THIRD
    assert len(list(volume.iterdir())) == 1


def test_an_archive_replaced_under_a_reader_gives_way_to_the_new_one(archive, worker, restored):
    def open_too_late(path):
        with mock.patch.object(cache_archives, "ZipFile", zipfile.ZipFile):
            worker("second", KERNELS | THIRD)[1].save()
        return zipfile.ZipFile(path)

    with mock.patch.object(cache_archives, "ZipFile", open_too_late):
        assert restored() == KERNELS | THIRD


def test_a_file_that_is_still_being_written_is_not_published(worker, volume):
    def write_and_grow(packed, file, name):
        write(packed, file, name)
        file.write_bytes(b"the whole file")

    write = zipfile.ZipFile.write
    with mock.patch.object(zipfile.ZipFile, "write", write_and_grow):
        worker("first", {"one.so": b"the wh"})[1].save()
    assert not volume.exists()


def test_a_full_volume_keeps_the_archive_that_it_has(archive, worker, volume):
    def fill(source, target):
        target.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        mock.patch("shutil.copyfile", fill),
        mock.patch.object(cache_archives.log, "warning") as warning,
    ):
        worker("second", THIRD)[1].save()
    assert "cannot be saved" in warning.call_args[0][0]
    assert list(volume.iterdir()) == [archive]


def test_what_is_compiled_later_is_saved_once_it_settles_and_at_the_stop(worker, restored):
    local, archives = worker("first", KERNELS)

    def life():
        assert restored() == KERNELS
        write_files(local, THIRD)
        yield False
        assert restored() == KERNELS
        yield False
        assert restored() == KERNELS | THIRD
        write_files(local, {"four.so": b"4"})
        yield True

    steps = life()
    archives.keep_saving(lambda seconds: next(steps))
    assert "four.so" in restored()
