"""`podllm deploy` runs without vLLM, so it keeps a copy of the names of its options."""

import pytest

from podllm.config.aliases import why_reserved
from podllm.deploy.variables import is_setting

pytestmark = pytest.mark.engine


def test_the_copy_of_vllms_option_names_is_whole(parser):
    spellings = (flag for action in parser.options.values() for flag in action.option_strings)
    names = {flag[2:].replace("-", "_") for flag in spellings if flag.startswith("--")}
    settable = {name for name in names if parser.name_of(name) in parser.options}
    passed_on = {name for name in settable if not why_reserved(parser.name_of(name))}
    missing = {name for name in passed_on if not is_setting(name.upper())}
    assert sorted(missing) == [], "Add these to config/vllm_options.txt."
