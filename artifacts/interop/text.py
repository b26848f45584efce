"""Bytes to text, in the encodings that editors and spreadsheets save."""

import charset_normalizer

from ...rl_core.base.errors import InputError

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def decoded(data: bytes) -> charset_normalizer.CharsetMatch:
    """Its `str` is the text, and its `encoding` what that was read as."""
    # Settings and numbers are no prose, so no share of odd characters rules an encoding out, or
    # ranks one above UTF-8.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=ENCODINGS, threshold=1e9, preemptive_behaviour=False
    )
    if not matches:
        raise InputError("it is not text in UTF-8, UTF-16 or Windows-1252")
    return min(matches, key=lambda m: ("\0" in str(m), m.encoding != "utf_8"))
