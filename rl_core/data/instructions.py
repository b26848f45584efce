"""The sentences of a student's demos: which it must be told, and their codes for each row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..base.embeddings import Embeddings
from ..base.episode import EpisodeTable
from ..base.errors import InputError
from ..base.language import TASK, Language, Source, Tokenizer
from ..base.schema import Schema
from ..base.sentence_model import SentenceModel
from ..base.spaces import TreePath, leaf_at, text_paths
from ..base.vocabulary import Vocabulary
from ..base.words import distinct, words_of

ROWS_AT_ONCE = 2**16


class Instructions:
    """`language` knows the sentences of the `training_episodes`, and those that the init did."""

    def __init__(
        self,
        table: EpisodeTable,
        schema: Schema,
        training_episodes: np.ndarray,
        init: Language,
        text_encoder: str | None,
    ) -> None:
        self.table = table
        self._episode_of = np.repeat(
            np.arange(len(table.endings)), np.diff(table.observation_offsets)
        )
        self._trained = np.isin(self._episode_of, training_episodes)
        # For each source: its sentences, and each row's place among them.
        self._sources: dict[Source, tuple[list[str], np.ndarray]] = {
            path: self._text_part(path) for path in text_paths(schema.observation_space)
        }
        sentences = [task or "" for task in table.tasks or [""] * len(table.endings)]
        tasks = distinct(sorted(filter(words_of, {sentences[e] for e in training_episodes})))
        reworded = text_encoder and tasks and not self._sources  # even one task can be
        if TASK in init.inputs or reworded or not self._observes(sentences, schema):
            names, places = np.unique(_all_given(sentences, init), return_inverse=True)
            self._sources[TASK] = names.tolist(), places[self._episode_of]
        empty = _empty_tokenizer(init, text_encoder, has_text=bool(self._sources))
        inputs = {
            source: init.inputs.get(source, empty).extended(self._episode_counts(source))
            for source in self._sources
        }
        tasks = inputs[TASK].sentences if TASK in inputs else tasks or init.tasks
        self.language = Language(tasks, inputs)

        # A held-out episode may hold a sentence that the policy would refuse.
        self._codes, self.known = {}, np.ones(len(self._episode_of), bool)
        for source, (names, places) in self._sources.items():
            tokenizer = inputs[source]
            known = np.array([not tokenizer.problem(name) for name in names])
            self._codes[source] = np.zeros((len(names), tokenizer.size), np.float32)
            self._codes[source][known] = tokenizer.encode(np.array(names, object)[known].tolist())
            self.known &= known[places]

    def codes(self, rows: np.ndarray) -> np.ndarray:  # [...] -> [..., language.size]
        """Of these rows of the table's observations."""
        codes = [self._codes[source][places[rows]] for source, (_, places) in self._sources.items()]
        return np.concatenate([np.zeros((*rows.shape, 0), np.float32), *codes], axis=-1)

    def _text_part(self, path: TreePath) -> tuple[list[str], np.ndarray]:
        column, count = leaf_at(self.table.observations, path), len(self._episode_of)
        found, places = dict[str, int](), np.empty(count, np.int32)
        for start in range(0, count, ROWS_AT_ONCE):
            rows = np.arange(start, min(start + ROWS_AT_ONCE, count))
            places[rows] = [found.setdefault(text, len(found)) for text in column[rows].tolist()]
        return list(found), places

    def _episode_counts(self, source: Source) -> Counter[str]:
        names, places = self._sources[source]
        pairs = np.unique((self._episode_of * len(names) + places)[self._trained])
        return Counter(names[place] for place in (pairs % len(names)).tolist())

    def _observes(self, sentences: Sequence[str], schema: Schema) -> bool:
        """Whether the observation tells the tasks apart: by `task_index`, or by its own text.

        One task needs no telling apart.
        """
        if any("task_index" in (part.name, *(part.names or ())) for part in schema.observations):
            return True
        task_of = {}
        for sentence, row in zip(sentences, self.table.observation_offsets, strict=False):
            text = tuple(words_of(names[places[row]]) for names, places in self._sources.values())
            if (task := words_of(sentence)) and task_of.setdefault(text, task) != task:
                return False
        return True


def _empty_tokenizer(init: Language, text_encoder: str | None, has_text: bool) -> Tokenizer:
    """Of the init's kind, if it reads any text."""
    if text_encoder and not has_text:
        raise InputError(
            "text_encoder: this has no effect, as the demos have no task sentences and no Text "
            "part. Remove it."
        )
    model = SentenceModel.find(text_encoder) if text_encoder else None
    theirs = next(iter(init.inputs.values()), None)
    if isinstance(theirs, Embeddings) and (not model or model.digest == theirs.model.digest):
        return replace(theirs, vocabulary=Vocabulary(), vectors=theirs.vectors[:0])
    if model and theirs:
        has = "another sentence model" if isinstance(theirs, Embeddings) else "learned words"
        raise InputError(
            f"text_encoder: the architecture comes with the init, which has {has}. Remove "
            "text_encoder."
        )
    return Embeddings.empty(model) if model else Vocabulary()


def _all_given(sentences: list[str], init: Language) -> list[str]:
    """An episode with no sentence may be of any task, unless there is only one."""
    if not (missing := [e for e, sentence in enumerate(sentences) if not words_of(sentence)]):
        return sentences
    tasks = distinct([*init.tasks, *filter(words_of, sentences)])
    if len(tasks) == 1:
        return [tasks[0]] * len(sentences)
    raise InputError(
        f"{len(missing):,} of the demos' {len(sentences):,} episodes have no task sentence, and "
        f"the policy is told its task, such as '{tasks[0]}' or '{tasks[1]}'. Give them theirs with "
        "`demoflow data edit --task-of EPISODES TEXT`, or as `Episode.task`."
    )


def episodes_by_task(table: EpisodeTable, episodes: np.ndarray) -> list[np.ndarray]:
    """All together, unless they hold several sentences."""
    groups = dict[tuple, list[int]]()
    for episode in episodes.tolist():
        task = table.tasks[episode] if table.tasks else None
        groups.setdefault(words_of(task or ""), []).append(episode)
    return list(map(np.array, groups.values())) if len(groups.keys() - {()}) > 1 else [episodes]
