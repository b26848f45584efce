"""Words that are learned from the demos, and which sentences of them a policy can know."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .errors import InputError
from .words import Words, distinct, words_of

MAX_WORDS = 256  # in a sentence
# Where so many sentences were each in one episode only, the demos themselves kept meeting new ones.
OPEN_ENDED_SENTENCES = 10


@dataclass(frozen=True)
class Vocabulary:
    """A sentence's codes are its words' places in `words`, counted from 1, and then zeros."""

    sentences: tuple[str, ...] = ()  # that were trained on
    words: tuple[str, ...] = ()
    size: int = 1  # the codes of a sentence
    open_ended: bool = False

    def extended(self, episodes: Mapping[str, int]) -> "Vocabulary":
        """With these sentences, each in so many episodes. Known words keep their codes."""
        counts = Counter[Words]()
        for sentence, count in episodes.items():
            counts[words_of(sentence)] += count
        if (longest := max(map(len, counts))) > MAX_WORDS:
            raise InputError(
                f"An instruction in the demos has {longest:,} words, and the most is {MAX_WORDS}."
            )
        open_ended = self.open_ended or list(counts.values()).count(1) >= OPEN_ENDED_SENTENCES
        return Vocabulary(
            distinct([*self.sentences, *sorted(episodes)]),
            (*self.words, *sorted({word for words in counts for word in words} - {*self.words})),
            max(self.size, longest + longest // 2 if open_ended else longest),
            open_ended,
        )

    def encode(self, sentences: Sequence[str]) -> np.ndarray:  # [B, size]
        codes = np.zeros((len(sentences), self.size), np.float32)
        for row, words in zip(codes, map(words_of, sentences), strict=True):
            row[: len(words)] = [self._codes[word] for word in words]
        return codes

    def problem(self, sentence: str) -> str | None:
        """Why acting on it would be a guess."""
        if (words := words_of(sentence)) in self._known:
            return None
        if not words:
            return "it has no words"
        if unknown := [word for word in words if word not in self._codes]:
            return f"no demo had the word '{unknown[0][:50]}'"
        if len(words) > self.size:
            return "it is longer than the demos' sentences"
        if self.open_ended or self._follows_a_pattern(words):
            return None
        return "the demos had its words, but do not show what they mean together"

    def to_json(self) -> dict[str, Any]:
        lists = {"sentences": list(self.sentences), "words": list(self.words)}
        return lists | {"size": self.size, "open_ended": self.open_ended}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Vocabulary":
        return cls(tuple(data["sentences"]), tuple(data["words"]), data["size"], data["open_ended"])

    def _follows_a_pattern(self, words: Words) -> bool:
        """Such as "go to the COLOUR THING". Each word must have been in its place in two sentences
        of the pattern, as one alone does not tell its meaning from its neighbours'.
        """
        pattern = tuple(self._classes[word] for word in words)
        return all(self._uses[pattern, place, word] >= 2 for place, word in enumerate(words))

    @cached_property
    def _classes(self) -> dict[str, frozenset[str]]:
        """Two words are of one class if two sentences differ in just them."""
        gaps = defaultdict(list)
        for words in self._known:
            for place, word in enumerate(words):
                gaps[words[:place], words[place + 1 :]].append(word)
        classes = {word: frozenset([word]) for word in self.words}
        for fillers in gaps.values():
            merged = frozenset().union(*(classes[word] for word in fillers))
            classes |= dict.fromkeys(merged, merged)
        return classes

    @cached_property
    def _uses(self) -> Counter[tuple]:
        patterns = {words: tuple(self._classes[word] for word in words) for words in self._known}
        return Counter((p, *use) for words, p in patterns.items() for use in enumerate(words))

    @cached_property
    def _known(self) -> set[Words]:
        return set(map(words_of, self.sentences))

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {word: code for code, word in enumerate(self.words, 1)}
