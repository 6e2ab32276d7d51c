"""Trains a BiLSTM under a CRF layer, on made-up sentences or on a CoNLL file.

    python examples/bilstm_crf.py
    python examples/bilstm_crf.py --train train.txt --test test.txt

A file has a token on each line, with its word in the first column and its tag in the last.
"""

import argparse
import collections
import gzip
import random
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import ebmdsl

CRF = """
const labels
domain Label = labels
size T
input  score[T] : real[Label]
output y[T] : Label
param A[Label, Label]
param first[Label]
factor emit for t in T: -score[t, y[t]]
factor link for t in T: A[y[t-1], y[t]] if t > 0 else first[y[t]]
loss nll()
"""
UNKNOWN_WORD, NO_TAG = 0, -100


class Tagger(nn.Module):
    def __init__(self, words, labels, width, loss):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.output = nn.Linear(2 * width, labels)
        self.crf = ebmdsl.torch.Layer(ebmdsl.compile(source=CRF, consts={"labels": labels}), loss)

    def scores(self, words, lengths):
        packed = pack_padded_sequence(self.embedding(words), lengths, batch_first=True, enforce_sorted=False)
        return self.output(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])

    def forward(self, words, tags, lengths):
        return self.crf(self.scores(words, lengths), tags, lengths=lengths)

    def decode(self, words, lengths):
        return self.crf.decode(self.scores(words, lengths), lengths=lengths)["y"]


def made_up(count):
    """Names of people and places share their words, so only the word before one tells which it is."""
    sentences = []
    for _ in range(count):
        sentences.append([])
        for kind, cue in random.choices([("PER", "dr"), ("LOC", "in")], k=random.randint(1, 3)):
            sentences[-1] += [(f"word{random.randrange(20)}", "O") for _ in range(random.randint(0, 3))] + [(cue, "O")]
            places = "B" + "I" * random.randint(0, 2)
            sentences[-1] += [(f"name{random.randrange(10)}", f"{place}-{kind}") for place in places]
    return sentences


def read_conll(path):
    sentences = [[]]
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        for cells in map(str.split, lines):
            if not cells:
                sentences.append([])
            elif cells[0] != "-DOCSTART-":
                sentences[-1].append((cells[0].lower(), cells[-1]))
    return [sentence for sentence in sentences if sentence]


def batches(sentences, words, tags, size):
    for start in range(0, len(sentences), size):
        group = sentences[start : start + size]
        x = [torch.tensor([words.get(word, UNKNOWN_WORD) for word, _ in sentence]) for sentence in group]
        y = [torch.tensor([tags.get(tag, NO_TAG) for _, tag in sentence]) for sentence in group]
        yield pad_sequence(x, True), pad_sequence(y, True, NO_TAG), torch.tensor(list(map(len, group)))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=Path, help="a CoNLL file; by default, made-up sentences")
    parser.add_argument("--test", type=Path, help="by default, the last tenth of the training data is held out")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--loss", help="such as 'softmax_margin()'; by default nll()")
    options = parser.parse_args(arguments)
    random.seed(0)
    torch.manual_seed(0)
    try:
        training = read_conll(options.train) if options.train else made_up(600)
        held = max(1, len(training) // 10)
        training, test = (training, read_conll(options.test)) if options.test else (training[:-held], training[-held:])
    except (OSError, UnicodeError) as error:
        parser.error(str(error))
    if not training or not test:
        parser.error("there are too few sentences to train and test on")

    counts = collections.Counter(word for sentence in training for word, _ in sentence)
    words = {word: number for number, word in enumerate((own for own in counts if counts[own] > 1), 1)}
    tags = {tag: number for number, tag in enumerate(sorted({tag for sentence in training for _, tag in sentence}))}
    tagger = Tagger(len(words) + 1, len(tags), options.width, options.loss)
    optimizer = torch.optim.Adam(tagger.parameters(), lr=0.01)
    for epoch in range(1, options.epochs + 1):
        started, total = time.perf_counter(), 0.0
        random.shuffle(training)
        for x, y, lengths in batches(training, words, tags, 32):
            optimizer.zero_grad()
            loss = tagger(x, y, lengths)
            loss.backward()
            optimizer.step()
            total += loss.item() * len(x)
        with torch.no_grad():
            tests = batches(test, words, tags, 256)
            right = sum(int(((tagger.decode(x, lengths) == y) & (y != NO_TAG)).sum()) for x, y, lengths in tests)
        accuracy, seconds = right / sum(map(len, test)), time.perf_counter() - started
        print(f"epoch {epoch}: loss {total / len(training):.3f}, test accuracy {accuracy:.4f}, {seconds:.1f} s")


if __name__ == "__main__":
    main()
