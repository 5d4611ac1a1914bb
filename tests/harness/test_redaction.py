import os
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from harness.redaction import redact, redact_pieces

SECRETS = {
    "SHORT_TOKEN": "abcd-1234",
    "LONG_TOKEN": "abcd-1234-and-more",
    "OVERLAPPING_TOKEN": "1234-abcd",
    "MY_PRIVATE_KEY": "BEGIN\nkey 1\nEND",
}


@given(
    st.lists(st.sampled_from([*SECRETS.values(), "abcd", "-", "\n", "é"]), max_size=20), st.integers(1, 40)
)
def test_a_text_is_redacted_alike_whole_and_in_pieces(parts, size):
    text = "".join(parts)
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    with mock.patch.dict(os.environ, SECRETS):
        assert "".join(redact_pieces(pieces, was_cut=False)) == redact(text)
