"""From an instruction's codes to features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..base.embeddings import Embeddings
from ..base.language import Language
from ..base.vocabulary import Vocabulary

WIDTH = 64  # the features of one sentence
# With more words in a batch, to encode each distinct sentence once gains more than the tape does.
MAX_REPEATED_WORDS = 256


class WordEncoder(nn.Module):
    """A GRU (Cho et al., 2014) over the words, so that their order counts, plus their sum.

    With the sum, a few sentences are enough to combine their words anew: see docs/language.md.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        # A word's embedding is its input to the three gates, which saves a product.
        self.embedding = nn.Embedding(1 + len(vocabulary.words), 3 * WIDTH)
        self.summed_embedding = nn.Embedding(1 + len(vocabulary.words), WIDTH, padding_idx=0)
        self.recurrent = nn.Linear(WIDTH, 3 * WIDTH)
        with torch.no_grad():  # some units start with a long memory, or first words would be lost
            self.recurrent.bias[WIDTH : 2 * WIDTH] = torch.linspace(0, -4, WIDTH)

    def forward(self, codes: Tensor) -> Tensor:  # [B, L] -> [B, WIDTH]
        words = codes.long()
        if torch.compiler.is_exporting() or not words.is_cpu or words.numel() <= MAX_REPEATED_WORDS:
            return self._read(words)
        sentences, places = _distinct_rows(words)
        longest = int(sentences.count_nonzero(1).max().clamp(min=1))
        return F.embedding(places, self._read(sentences[:, :longest]))

    def _read(self, words: Tensor) -> Tensor:
        inputs = self.embedding(words.T)  # [L, B, 3 × WIDTH]
        state = inputs.new_zeros(inputs.shape[1], WIDTH)
        for word, present in zip(inputs.unbind(), (words.T > 0)[:, :, None].unbind(), strict=True):
            word_gates, word_value = word.split(2 * WIDTH, dim=1)
            state_gates, state_value = self.recurrent(state).split(2 * WIDTH, dim=1)
            reset, update = (word_gates + state_gates).sigmoid().chunk(2, dim=1)
            value = torch.addcmul(word_value, reset, state_value).tanh()
            state = torch.addcmul(state, update * present, value - state)
        return F.layer_norm(state, (WIDTH,)) + self.summed_embedding(words).sum(1) / 2


def _distinct_rows(words: Tensor) -> tuple[Tensor, Tensor]:  # [B, L] -> [S, L], [B]
    """As `unique(dim=0)`, which takes longer than the network does."""
    places = words.new_zeros(len(words))
    for column in words.unbind(1):
        _, places = (places << 32 | column).unique(return_inverse=True)
    sentences = words.new_empty(int(places.max()) + 1, words.shape[1])
    return sentences.index_copy_(0, places, words), places


class EmbeddingEncoder(nn.Module):
    """A pretrained embedding, standardised by those of the demos' sentences, and narrowed."""

    mean: Tensor
    scale: Tensor

    def __init__(self, embeddings: Embeddings) -> None:
        super().__init__()
        vectors = torch.tensor(embeddings.vectors)
        self.register_buffer("mean", vectors.mean(0))
        # One sentence has no spread. Those that fine-tuning adds get that of unit vectors.
        spread = float((vectors - self.mean).square().mean().sqrt()) or embeddings.size**-0.5
        self.register_buffer("scale", torch.tensor(1 / spread))
        self.linear = nn.Linear(embeddings.size, WIDTH)

    def forward(self, codes: Tensor) -> Tensor:  # [B, size] -> [B, WIDTH]
        return F.layer_norm(self.linear((codes - self.mean) * self.scale), (WIDTH,))


class TextEncoder(nn.Module):
    """Rows [B, …] that end in a language's codes, to features [B, size]. The size may be 0."""

    def __init__(self, language: Language) -> None:
        super().__init__()
        self.sizes = [tokenizer.size for tokenizer in language.inputs.values()]
        self.encoders = nn.ModuleList(
            WordEncoder(each) if isinstance(each, Vocabulary) else EmbeddingEncoder(each)
            for each in language.inputs.values()
        )
        self.columns, self.size = language.size, WIDTH * len(self.sizes)

    def forward(self, rows: Tensor) -> Tensor:
        if not self.size:
            return rows[:, :0].float()
        codes = rows[:, -self.columns :].split(self.sizes, dim=1)
        return torch.cat([f(x) for f, x in zip(self.encoders, codes, strict=True)], dim=1)
