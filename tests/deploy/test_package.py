"""Where workers get podllm from: `--package`, or the place that this podllm came from."""

import json
import shutil
from urllib.parse import urlsplit

import pytest

from podllm.deploy import package
from podllm.deploy.stock_image import IMAGE, package_in, start_command
from tests.support.git_host import BITBUCKET, GITHUB, GITLAB, commit_all, git

CREATE = "deploy org/model --name chat --yes --wait 0"


@pytest.fixture
def installed(podllm, runpod):
    """Deploys, and returns what the endpoint's workers install."""

    def run(line="", command=CREATE):
        ended = podllm(f"{command} {line}")
        assert ended.code == 0, ended.err
        assert "s3cret" not in ended.out + ended.err
        return package_in(runpod.only.config["args"])

    return run


@pytest.fixture
def refusal(podllm, runpod):
    def run(line=""):
        ended = podllm(f"{CREATE} {line}")
        assert (ended.code, runpod.endpoints) == (2, {})
        assert "s3cret" not in ended.out + ended.err
        return ended.err

    return run


@pytest.fixture
def checkout(git_host, tmp_path, came_from):
    folder = tmp_path / "my checkout"
    git(tmp_path, "clone", "--quiet", git_host.folder, folder)
    git(folder, "remote", "set-url", "origin", f"{git_host.url}.git")
    came_from(url=folder.as_uri(), dir_info={"editable": True})
    return folder


def with_login(url, login="me:s3cret"):
    return url.replace("://", f"://{login}@")


@pytest.mark.parametrize("layout", [GITHUB, GITLAB, BITBUCKET])
def test_a_git_url_becomes_the_archive_of_its_commit(git_host, installed, layout):
    git_host.layout = layout
    assert installed(f"--package git+{git_host.url}") == git_host.archive_url(git_host.commit)


@pytest.mark.parametrize("form", ["git+{url}@v1", "{url}.git@fix/it#egg=podllm", "{url}@{short}"])
def test_a_tag_a_branch_and_a_short_commit_are_resolved(git_host, installed, form):
    git(git_host.folder, "tag", "--annotate", "--no-sign", "--message", "First", "v1")
    git(git_host.folder, "branch", "fix/it")
    commit_all(git_host.folder)
    url = form.format(url=git_host.url, short=git_host.commit[:8])
    assert installed(f"--package {url}") == git_host.archive_url(git_host.commit)


def test_what_workers_could_not_install_creates_nothing(git_host, refusal):
    assert "answered HTTP 404" in refusal(f"--package git+{git_host.url}-misspelt")
    assert "have v9" in refusal(f"--package git+{with_login(git_host.url)}@v9")
    shutil.rmtree(git_host.folder / "src")
    commit_all(git_host.folder)
    assert "does not hold podllm" in refusal(f"--package git+{git_host.url}")
    git_host.__exit__()
    assert "did not answer" in refusal(f"--package git+{with_login(git_host.url)}")


def test_a_private_repository_needs_its_login_in_the_url(
    git_host, installed, refusal, tmp_path, monkeypatch
):
    git_host.login, git_host.has_sign_in_page = "me:s3cret", True
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password s3cret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert "serves no archive" in refusal(f"--package git+{git_host.url}")
    wanted = with_login(git_host.archive_url(git_host.commit))
    assert installed(f"--package git+{with_login(git_host.url)}") == wanted


def test_a_private_repository_on_github_is_read_through_its_api():
    (url,) = package._archive_urls(urlsplit("https://token@github.com/org/podllm"))
    assert url == "https://token@api.github.com/repos/org/podllm/tarball/{}"
    assert start_command(url.format("0a1b"))[-1].endswith("/tarball/0a1b")


@pytest.mark.parametrize("image", ["", "--image vllm/vllm-openai:v0.32.0"])
def test_a_checkout_deploys_its_own_commit(git_host, checkout, installed, image):
    commit_all(git_host.folder)
    git(checkout, "remote", "set-url", "origin", with_login(git_host.url))
    (checkout / ".env").write_text("")
    assert installed(image) == git_host.archive_url(git_host.commit)


def test_a_checkout_that_workers_cannot_get_is_refused(git_host, checkout, refusal):
    git_host.login = "me:s3cret"
    git(checkout, "remote", "set-url", "origin", with_login(git_host.url))
    assert "answered HTTP 404" in refusal()
    git_host.login = None
    (checkout / "src/podllm/mine.py").write_text("")
    assert "has changes that are not committed" in refusal()
    assert f"have {commit_all(checkout)}" in refusal()
    git(checkout, "remote", "set-url", "origin", git_host.folder)
    assert "no public address" in refusal()
    git(checkout, "remote", "remove", "origin")
    assert "no git checkout with a remote" in refusal()


@pytest.mark.parametrize(
    "remote", ["git@host.test:org/podllm", "ssh://git@host.test:22/org/podllm"]
)
def test_an_ssh_remote_is_looked_for_over_https(checkout, git_host, monkeypatch, installed, remote):
    fetch = package._fetch
    monkeypatch.setattr(package, "_fetch", lambda url: fetch(git_host.origin + urlsplit(url).path))
    git(checkout, "remote", "set-url", "origin", remote)
    assert installed() == "https://host.test" + GITHUB.format(git_host.commit)


def test_an_install_from_git_deploys_the_commit_that_it_got(git_host, came_from, installed):
    came_from(url=git_host.url, vcs_info={"vcs": "git", "commit_id": git_host.commit})
    commit_all(git_host.folder)
    assert installed() == git_host.archive_url(git_host.commit)


def test_an_install_from_an_archive_deploys_it_if_public(git_host, came_from, installed, refusal):
    assert "a package index" in refusal()
    came_from(url="file:///dist/podllm-0.1.0-py3-none-any.whl", archive_info={})
    assert "no public address" in refusal()
    url = git_host.archive_url(git_host.commit)
    came_from(url=f"{url}?signature=s3cret", archive_info={})
    git_host.login = "me:s3cret"
    assert "answered HTTP 404" in refusal()
    git_host.login = None
    assert installed() == url


def test_a_file_follows_its_branch_and_flags_keep_the_commit(git_host, podllm, installed, tmp_path):
    (tmp_path / "chat.yaml").write_text(f"name: chat\nmodel: org/model\npackage: {git_host.url}")
    first = installed(command="deploy chat.yaml --yes --wait 0")
    assert podllm("deploy chat.yaml --check").code == 0
    newer = commit_all(git_host.folder)
    assert installed("--max-workers 3") == first
    assert installed(command="deploy chat.yaml --yes --wait 0") == git_host.archive_url(newer)


def test_an_endpoint_with_the_first_releases_command_is_kept_or_updated(
    git_host, deploy, installed, podllm, runpod, tmp_path
):
    deploy()
    url = f"git+{git_host.url}"
    command = {"entrypoint": ["sh"], "cmd": ["-c", 'uv pip install "$1"', "sh", f"podllm @ {url}"]}
    runpod.only.config |= {"image": IMAGE, "args": json.dumps(command)}
    assert installed("--max-workers 3") == url
    (tmp_path / "chat.yaml").write_text(podllm("export chat").out)
    updated = installed(command="deploy chat.yaml --yes --wait 0")
    assert updated == git_host.archive_url(git_host.commit)
    assert podllm("deploy chat.yaml --check").code == 0
