import ast
import re

from tests.support.process import ROOT


def test_every_message_on_the_page_is_one_that_podllm_gives():
    sources = [*ROOT.glob("src/**/*.py"), *ROOT.glob("builder/*.py")]
    nodes = (node for file in sources for node in ast.walk(ast.parse(file.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    messages = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert messages
    assert [message for message in messages if message not in texts] == []
