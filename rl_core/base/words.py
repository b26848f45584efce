"""A sentence's words, in any script. Letter case, punctuation and Unicode form do not count."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

Words: TypeAlias = tuple[str, ...]

# Scripts that put no spaces between words, by how their characters' Unicode names start.
UNSPACED = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
# Over the classes of a text's characters. A sign stays, as "-1" and "-x" are not "1" and "x".
WORD = re.compile(
    r"(?<![admu])-(?=a)|(?<![ad])-(?= *\.?d)|(?:(?<![ad.])\.)?d+(?:\.d+)*|a[am]*|[us]m*"
)
# Word processors turn a minus sign into a dash.
DASHES = dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-")
SYMBOLS = "%‰/&#"  # that Unicode counts as punctuation


@lru_cache(maxsize=2**16)
def words_of(text: str) -> Words:
    """Each number and each symbol is a word, and so is each character of Chinese or Thai."""
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    text = "".join(c for c in text.translate(DASHES) if not _is_invisible(c))
    classes = "".join(map(_class_of, text))
    return tuple(text[word.start() : word.end()] for word in WORD.finditer(classes))


def distinct(sentences: Iterable[str]) -> tuple[str, ...]:
    """The first spelling of each."""
    spellings = dict[Words, str]()
    for sentence in sentences:
        spellings.setdefault(words_of(sentence), str(sentence))
    return tuple(spellings.values())


def _is_invisible(character: str) -> bool:
    """Such as a byte order mark, a soft hyphen, or the selector of an emoji's style."""
    return unicodedata.category(character) == "Cf" or "\ufe00" <= character <= "\ufe0f"


def _class_of(character: str) -> str:
    """a: letter, u: letter of an unspaced script, m: mark, d: digit, s: symbol."""
    category = unicodedata.category(character)[0]
    if character in "-.,":
        return "-" if character == "-" else "."
    if character in SYMBOLS:
        return "s"
    if category == "L":
        return "u" if unicodedata.name(character, "").startswith(UNSPACED) else "a"
    return {"M": "m", "N": "d", "S": "s"}.get(category, " ") if character != "`" else " "
