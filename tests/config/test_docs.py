"""Run this file to bring the table in docs/configuration.md and .env.example up to date."""

import re
from pathlib import Path

from podllm.config import Config, Findings, Settings
from podllm.config.aliases import ALIASES, main_name, variables
from podllm.fields.values import as_text

ROOT = Path(__file__).parents[2]
PAGE, EXAMPLE = ROOT / "docs/configuration.md", ROOT / ".env.example"
TABLE = re.compile(r"\| Variable \| Default \| Meaning \|\n(\|.*\n)*")
EXAMPLE_START = """\
# Copy this file to .env and uncomment what you change. See docs/configuration.md.

# Any option of vLLM, with its flag's name in capitals. For example:
#HF_TOKEN=
#MAX_MODEL_LEN=
#NUM_GPU_SHARD=
#VLLM_EXTRA_ARGS=
"""


def rows():
    for name, field in Settings.model_fields.items():
        yield variables(main_name(name)), as_text(field.default), field.description


def page_with_table():
    table = "| Variable | Default | Meaning |\n|---|---|---|\n"
    for names, default, meaning in rows():
        shown = " or ".join(f"`{name}`" for name in names)
        table += f"| {shown} | {default and f'`{default}`'} | {meaning} |\n"
    page, count = TABLE.subn(lambda _: table, PAGE.read_text())
    assert count == 1
    return page


def example():
    entries = [f"\n# {meaning}\n#{names[0]}={default}\n" for names, default, meaning in rows()]
    return EXAMPLE_START + "".join(entries)


def test_the_page_and_the_example_follow_the_model():
    assert PAGE.read_text() == page_with_table()
    assert EXAMPLE.read_text() == example()


def test_the_page_gives_every_other_name():
    page = PAGE.read_text()
    assert [name for names in ALIASES.values() for name in names if f"`{name}`" not in page] == []


def test_the_example_changes_nothing_when_all_of_it_is_uncommented():
    environ, findings = dict(re.findall(r"^#(\w+)=(.*)", EXAMPLE.read_text(), re.M)), Findings()
    read, defaults = Config(environ, findings).settings, Config({}, findings).settings
    assert (read.model_dump(), findings) == (defaults.model_dump(), Findings())


if __name__ == "__main__":
    PAGE.write_text(page_with_table())
    EXAMPLE.write_text(example())
