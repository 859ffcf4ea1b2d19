"""Hypothesis strategies for what callers might send."""

from hypothesis import strategies as st

EDGES = [0, 1, -1, 2, 10.5, 1e-45, 1e-7, 1e39, 1e308, 2**31, 2**63 - 1, 2**63, 2**64, -(2**63) - 1]
EDGES += [float("nan"), float("inf"), True, False, None, "", " ", "0", "true", "\x00", "\ud800"]
EDGES += ["{", "{}", "(", "[" * 5000, 49151, 49152, [], {}]

scalars = st.sampled_from(EDGES) | st.integers(-3, 40) | st.floats() | st.text(max_size=8)


def json_values(keys=st.text(max_size=4)):  # noqa: B008
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=6,
    )
