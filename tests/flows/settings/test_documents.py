"""An experiment file reads the same in each encoding that editors save."""

import pytest

from demoflow.flows.settings.documents import read_document
from demoflow.rl_core import InputError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
REMARKS = [
    "plain",
    "Größe, año, ±5 µs",
    "“quoted” – 5 °C …",
    "-*- coding: latin-1 -*-",
    "γ=0.99, λ≈0.95 → ε",
    "中文注释，" * 20,
    "Привет мир",
    "🚀🚀🚀 ✅",
    "─" * 70,
    "•" * 30,
]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_keeps_its_letters(tmp_path, encoding):
    for remark in REMARKS:
        for end in ("", " ", "\x1a"):
            text = f'# {remark}\r\nname = "café"\r\n[env]\r\n\xa0\xa0id = "CartPole-v1"\r\n{end}'
            (tmp_path / "a.toml").write_bytes(text.encode(encoding, errors="ignore"))
            document = read_document(tmp_path / "a.toml")
            assert document == {"name": "café", "env": {"id": "CartPole-v1"}}, remark


def test_what_is_no_text_is_refused(tmp_path):
    (tmp_path / "a.toml").write_bytes(b"\x81\x8d\xff")
    with pytest.raises(InputError, match=r"a\.toml: it is not text"):
        read_document(tmp_path / "a.toml")
