"""`podllm plan` and `deploy` run without vLLM, so they keep a table of each tested release."""

import pytest

from podllm.config.known import check_option, table_of
from podllm.config.raw import Origin, RawSetting
from podllm.system.processes import in_fork
from podllm.vllm_releases import RELEASES, installed_version

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(
        installed_version() not in RELEASES, reason="An untested vLLM has no table."
    ),
]
SAMPLES = ("0", "1", "-1", "8", "8.0", "0.5", "1e3", "4k", "4K", "1.5k", "auto", "Auto", "yes")
SAMPLES += ("bf16", "torch.float16", "lots", "nan", "{}", "[1]", "model,worker")


def test_the_table_of_the_installed_release_is_up_to_date(parser):
    def read():
        from builder.vllm_tables.table import read_table

        return read_table(parser)

    assert in_fork(read) == table_of(installed_version())._asdict(), "Run `make vllm-tables`."


def test_the_table_judges_a_value_as_the_worker_does(parser):
    from podllm.engine.start.options.convert import convert

    def accepts(check, *arguments):
        try:
            check(*arguments)
        except ValueError:
            return False
        return True

    differences = []
    for name, rule in table_of(installed_version()).options.items():
        action = parser.options[parser.name_of(name)]
        if "type" not in rule and not action.choices:
            continue  # The worker checks it later, or not at all.
        for text in SAMPLES:
            by_worker = accepts(convert, action, RawSetting(name, text, name, Origin.VARIABLE))
            by_table = accepts(check_option, name, rule, text)
            # The keys of an object are left to the worker.
            if by_worker != by_table and not (by_table and text == "{}"):
                differences.append((name, text, by_worker))
    assert differences == []
