from pathlib import Path

from tests.support.fake_engine import counted
from tests.support.manual import code_blocks
from tests.support.model_configs import LLAMA_8B

PAGE = "docs/guides/deploy.md"


def test_the_guide_takes_an_endpoint_from_its_plan_to_its_deletion(
    podllm, publish, runpod, git_host, came_from, capsys
):
    def follow(block):
        """Type each podllm command, agree to its question, and return what they print."""
        lines = block.replace("\\\n", "").splitlines()
        commands = [line.removeprefix("podllm ") for line in lines if line.startswith("podllm ")]
        results = [podllm(command, typed="y\n") for command in commands]
        assert all(ended.code == 0 for ended in results), results
        return "".join(ended.out for ended in results)

    publish(LLAMA_8B, 16, "Qwen/Qwen3-8B")
    came_from(url=git_host.url, vcs_info={"commit_id": git_host.commit})
    plan, create, inspect, export, update, end = code_blocks(PAGE, "sh")

    assert "Recommended: 1 x" in follow(plan)
    assert "It answers" in follow(create)
    exec(*code_blocks(PAGE, "python"), {})
    assert counted(50) in capsys.readouterr().out
    assert "Ready in" in follow(inspect)

    command, file = export.strip().split(" > ")
    assert "name: chat" in follow(command)
    Path(file).write_text(*code_blocks(PAGE, "yaml"))
    assert "It answers" in follow(update)
    assert runpod.only.config["env"]["DEFAULT_SYSTEM_PROMPT"] == "Answer briefly."
    assert runpod.only.config["workers"]["max"] == 3

    follow(end)
    assert runpod.endpoints == {}
