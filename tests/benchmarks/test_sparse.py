from types import SimpleNamespace

import pytest

from benchmarks import sparse
from benchmarks.report import replace_section


def test_speed_is_a_ratio_and_perplexity_a_rise():
    dense = {sparse.FIRST_TOKEN: 20, sparse.PASSKEYS: 0, "perplexity": 10}
    results = {"dense": dense, "sparse": dense | {sparse.FIRST_TOKEN: 8, "perplexity": 10.2}}
    assert sparse.report("model", results).splitlines()[2:] == [
        "| first token, s | 20 | 8 | 2.5x faster |",
        "| passkeys found, of 5 | 0 | 0 | - |",
        "| perplexity | 10.00 | 10.20 | +2.0% |",
    ]


def test_a_passkey_stands_once_at_its_depth_in_a_prompt_of_the_same_length():
    by_word = SimpleNamespace(encode=lambda text: SimpleNamespace(ids=text.split()))
    prompt = sparse.hide_passkey(by_word, ["word"] * 1000, 12345, depth=0.3)
    assert (len(prompt), prompt.count("12345.")) == (1000, 1)
    assert prompt.index("12345.") == pytest.approx(300, abs=10)
    assert prompt[-4:] == ["The", "pass", "key", "is"]


@pytest.mark.parametrize("part", sparse.PARTS)
def test_the_page_has_a_place_for_each_table(part):
    assert "new figures" in replace_section(
        sparse.PAGE.read_text(), f"sparse {part}", "new figures"
    )
