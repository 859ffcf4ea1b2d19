import pytest

from podllm.engine.structured.mistral import mismatch_warning


@pytest.mark.parametrize(
    ("vllm", "mistral_common", "warns"),
    [
        ("0.32.0+cpu", "1.13.1", True),
        ("0.32.0", "1.12.0", False),
        ("0.36.0", "1.13.1", False),
    ],
)
def test_a_mistral_common_too_new_for_vllm_is_named(vllm, mistral_common, warns):
    assert ("mistral-common<1.13" in (mismatch_warning(vllm, mistral_common) or "")) is warns
