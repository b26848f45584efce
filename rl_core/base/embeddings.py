"""Sentences as a frozen, pretrained model embeds them, and which of them a policy can know."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from .sentence_model import SentenceModel
from .vocabulary import Vocabulary
from .words import Words, words_of

MIN_SIMILARITY = 0.4  # to the nearest sentence of the demos. docs/language.md has the measurement
# Some models give a cosine of 0.7 to any two sentences. So a similarity of 0 is that of these.
UNRELATED = (
    "bring me a glass of water",
    "the train leaves at noon",
    "paint the fence green",
    "who wrote this song?",
    "add the two numbers",
    "feed the cat",
    "it snowed all winter",
    "sign the contract",
)


@dataclass(frozen=True, eq=False)
class Embeddings:
    """A sentence's codes are its embedding. The demos' are kept, so they need no model.

    A network that saw a few sentences has learned nothing of the space between them. So a rewording
    gets the nearest one's codes, unless the demos showed how to read new sentences.
    """

    model: SentenceModel
    vocabulary: Vocabulary
    vectors: np.ndarray  # [sentences, size]
    unrelated_cosine: float

    @classmethod
    def empty(cls, model: SentenceModel) -> "Embeddings":
        vectors = model.embed(UNRELATED)
        cosines = (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]
        return cls(model, Vocabulary(), vectors[:0], round(float(cosines.mean()), 3))

    @property
    def sentences(self) -> tuple[str, ...]:
        return self.vocabulary.sentences

    @property
    def size(self) -> int:
        return self.vectors.shape[1]

    @property
    def open_ended(self) -> bool:
        return self.vocabulary.open_ended

    def extended(self, episodes: Mapping[str, int]) -> "Embeddings":
        """With these sentences, each in so many episodes."""
        vocabulary, vectors = self.vocabulary.extended(episodes), self.vectors
        if new := vocabulary.sentences[len(vectors) :]:
            vectors = np.concatenate([vectors, self.model.embed(new)])
        return Embeddings(self.model, vocabulary, vectors, self.unrelated_cosine)

    def encode(self, sentences: Sequence[str]) -> np.ndarray:  # [B, size]
        codes = [self._read(sentence)[0] for sentence in sentences]
        return np.array(codes, np.float32).reshape(-1, self.size)

    def problem(self, sentence: str) -> str | None:
        """Why acting on it would be a guess."""
        if not words_of(sentence):
            return self.vocabulary.problem(sentence)
        if (similarity := self.similarity(sentence)) >= MIN_SIMILARITY:
            return None
        return (
            f"it is unlike all the demos' sentences (its similarity is {similarity:.2f}, and the "
            f"least is {MIN_SIMILARITY})"
        )

    def similarity(self, sentence: str) -> float:
        return (self._read(sentence)[1] - self.unrelated_cosine) / (1 - self.unrelated_cosine)

    @cached_property
    def _read(self) -> Callable[[str], tuple[np.ndarray, float]]:
        """A sentence's codes, and its cosine with the nearest known one."""
        places: dict[Words, int] = {words_of(s): i for i, s in enumerate(self.sentences)}

        @lru_cache(maxsize=4096)
        def read(sentence: str) -> tuple[np.ndarray, float]:
            if (place := places.get(words_of(sentence))) is not None:
                return self.vectors[place], 1.0
            (vector,) = self.model.embed([sentence])
            cosines = self.vectors @ vector
            composed = self.open_ended or not self.vocabulary.problem(sentence)
            return vector if composed else self.vectors[cosines.argmax()], float(cosines.max())

        return read

    # A stored policy holds a copy of the model, so that it never depends on a hub.

    def to_json(self) -> dict[str, Any]:
        model = {"model": self.model.digest, "unrelated_cosine": self.unrelated_cosine}
        return self.vocabulary.to_json() | model

    @classmethod
    def from_json(cls, data: Mapping[str, Any], model: Path, vectors: np.ndarray) -> "Embeddings":
        vocabulary = Vocabulary.from_json(data)
        return cls(
            SentenceModel(model, data["model"]), vocabulary, vectors, data["unrelated_cosine"]
        )
