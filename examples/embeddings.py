"""Trains word vectors with sparse gradients, and times the step beside the dense one.

The model is fastText's skip-gram (Bojanowski et al., 2017): a word's vector is the mean of the rows
that its character n-grams hash to, and it learns to tell nearby words from random ones.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus
from tqdm import trange

import torch_optim_cuda as toc
from examples import text
from examples.options import positive

BATCH = 512
WINDOW = 4
NEGATIVES = 5
LEAST_COUNT = 3
LEAST_VOCABULARY = 10
LR = 10.0
COMPARED_STEPS = 20


class Corpus:
    def __init__(self, words: list[str], buckets: int, device: str) -> None:
        counts = {word: n for word, n in Counter(words).most_common() if n >= LEAST_COUNT}
        if len(counts) < LEAST_VOCABULARY:
            raise ValueError(
                f"the text is too short: it needs {LEAST_VOCABULARY} words that occur at least "
                f"{LEAST_COUNT} times, but has {len(counts)}"
            )
        self.vocabulary = list(counts)
        numbers = {word: number for number, word in enumerate(counts)}
        tokens = torch.tensor([numbers[word] for word in words if word in numbers])
        # As in word2vec, frequent words are thinned out, and drawn as negatives more often.
        shares = torch.tensor(list(counts.values())) / len(tokens)
        kept = torch.rand(len(tokens)) < (1e-3 / shares[tokens]).sqrt()
        self.tokens = (tokens[kept] if kept.sum() > 2 * WINDOW else tokens).to(device)
        self.noise = (shares**0.75).to(device)
        self.ngrams = torch.tensor([text.ngram_rows(word, buckets) for word in counts]).to(device)

    def batch(self) -> tuple[Tensor, Tensor]:
        """Each word's n-grams, and its candidates: a nearby word, then random ones."""
        device = self.tokens.device
        centres = torch.randint(WINDOW, len(self.tokens) - WINDOW, (BATCH,), device=device)
        offsets = torch.randint(-WINDOW, WINDOW, (BATCH,), device=device)
        nearby = self.tokens[centres + offsets + (offsets >= 0)]
        negatives = torch.multinomial(self.noise, BATCH * NEGATIVES, True).view(BATCH, -1)
        return self.ngrams[self.tokens[centres]], torch.cat([nearby[:, None], negatives], 1)


class SkipGram(nn.Module):
    def __init__(self, buckets: int, vocabulary: int, width: int, *, sparse: bool) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(buckets + 1, width, padding_idx=0, sparse=sparse)
        self.contexts = nn.Embedding(vocabulary, width, sparse=sparse)
        for table in self.parameters():
            nn.init.uniform_(table, -1 / width, 1 / width)

    def forward(self, ngrams: Tensor, candidates: Tensor) -> Tensor:
        scores = (self.contexts(candidates) * self.words(ngrams)[:, None]).sum(2)
        # A sum, since the gradients of a mean would vanish beside Adadelta's eps.
        return softplus(-scores[:, 0]).sum() + softplus(scores[:, 1:]).sum()


class Method(NamedTuple):
    optimizer: type[torch.optim.Optimizer]
    sparse: bool


METHODS = {
    "torch Adadelta, dense": Method(torch.optim.Adadelta, sparse=False),
    "toc.Adadelta, dense": Method(toc.Adadelta, sparse=False),
    "toc.Adadelta, sparse": Method(toc.Adadelta, sparse=True),
}


class Step(NamedTuple):
    loss: float
    update_ms: float
    whole_ms: float


def milliseconds(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return 1e3 * time.perf_counter()


def take_step(model: SkipGram, optimizer: torch.optim.Optimizer, corpus: Corpus) -> Step:
    batch, device = corpus.batch(), corpus.tokens.device
    start = milliseconds(device)
    optimizer.zero_grad()
    loss = model(*batch)
    loss.backward()
    before_update = milliseconds(device)
    optimizer.step()
    end = milliseconds(device)
    return Step(loss.item() / BATCH, end - before_update, end - start)


@torch.no_grad()
def print_neighbours(model: SkipGram, corpus: Corpus, words: Sequence[str], buckets: int) -> None:
    vectors = normalize(model.words(corpus.ngrams))
    for word in words:
        vector = model.words(corpus.ngrams.new_tensor([text.ngram_rows(word, buckets)]))[0]
        nearest = [corpus.vocabulary[i] for i in (vectors @ vector).topk(7).indices]
        print(f"{word}: {', '.join([other for other in nearest if other != word][:6])}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a plain text file (default: Python's reference)")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--words", default="", help="words whose neighbours to show")
    parser.add_argument("--steps", type=positive, default=2000)
    parser.add_argument("--buckets", type=positive, default=1_000_000)
    parser.add_argument("--width", type=positive, default=32)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    try:
        content = text.read_text(args.text, args.encoding) if args.text else text.python_reference()
        words = text.words_in(content)
        corpus = Corpus(words, args.buckets, args.device)
    except ValueError as error:
        parser.error(str(error))
    print(f"{len(words):,} words, {len(corpus.vocabulary):,} in the vocabulary\n")

    print(f"{'':22} {'update, ms':>11} {'whole step, ms':>15} {f'loss at {COMPARED_STEPS}':>11}")
    for name, method in METHODS.items():
        torch.manual_seed(0)
        model = SkipGram(args.buckets, len(corpus.vocabulary), args.width, sparse=method.sparse)
        optimizer = method.optimizer(model.to(args.device).parameters(), lr=LR)
        steps = [take_step(model, optimizer, corpus) for _ in range(COMPARED_STEPS)]
        _, update_ms, whole_ms = map(statistics.median, zip(*steps, strict=True))
        print(f"{name:22} {update_ms:11.3f} {whole_ms:15.3f} {steps[-1].loss:11.5f}")

    # The last method is the sparse one, which goes on alone.
    losses = [take_step(model, optimizer, corpus).loss for _ in trange(args.steps, disable=None)]
    print(f"\nAfter {args.steps:,} more steps: loss {statistics.mean(losses[-50:]):.3f}\n")
    common = corpus.vocabulary[: len(corpus.vocabulary) // 8 + 1]
    shown = text.words_in(args.words) or common[:: -(len(common) // 6 + 1)]
    print_neighbours(model, corpus, shown, args.buckets)


if __name__ == "__main__":
    main()
