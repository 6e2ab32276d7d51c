"""Writing given weights as a CRFsuite model, so that both sides of a benchmark can run the very same one."""

import struct

import numpy as np

_WORD = 0xFFFFFFFF
_FEATURE = np.dtype([("is_transition", "<u4"), ("source", "<u4"), ("label", "<u4"), ("score", "<f8")])
_TABLES = 256


def model_bytes(labels, attributes, state_scores, transition_scores):
    """The scores are [attribute, label] and [label, label]; those that are 0 are left out."""
    parts = []
    for is_transition, scores in enumerate((state_scores, transition_scores)):
        parts.append(part := np.zeros(np.count_nonzero(scores), _FEATURE))
        part["is_transition"], part["score"] = is_transition, scores[scores != 0]
        part["source"], part["label"] = np.nonzero(scores)
    features = np.concatenate(parts)
    body, offsets = b"", []
    for section in (
        lambda _: struct.pack("<4sII", b"FEAT", 12 + features.nbytes, len(features)) + features.tobytes(),
        lambda _: _dictionary(labels),
        lambda _: _dictionary(attributes),
        lambda at: _lists(b"LFRF", at, np.count_nonzero(transition_scores, axis=1), len(parts[0])),
        lambda at: _lists(b"AFRF", at, np.count_nonzero(state_scores, axis=1), 0),
    ):
        offsets.append(48 + len(body))
        body += section(offsets[-1])
        body += bytes(-len(body) % 4)
    counts = (len(features), len(labels), len(attributes))
    return struct.pack("<4sI4s9I", b"lCRF", 48 + len(body), b"FOMC", 100, *counts, *offsets) + body


def _lists(name, offset, counts, first):
    """Each source's features, which are numbered in a row from `first` on."""
    starts = np.cumsum(counts) - counts
    lists = np.insert(first + np.arange(counts.sum()), starts, counts)
    places = offset + 12 + 4 * (len(counts) + starts + np.arange(len(counts)))
    words = np.concatenate([places, lists]).astype("<u4")
    return struct.pack("<4sII", name, 12 + words.nbytes, len(counts)) + words.tobytes()


def _dictionary(names):
    """From names to numbers by open addressing in many tables, and back by a list."""
    start = 24 + 8 * _TABLES
    records, places, tables = bytearray(), [], [[] for _ in range(_TABLES)]
    for number, name in enumerate(names):
        key = name.encode() + b"\0"
        places.append(start + len(records))
        tables[(code := _hash(key)) % _TABLES].append((code, places[-1]))
        records += struct.pack("<II", number, len(key)) + key
    directory = []
    for table in tables:
        slots = [(0, 0)] * (2 * len(table))
        for code, place in table:
            slot = (code >> 8) % len(slots)
            while slots[slot][1]:
                slot = (slot + 1) % len(slots)
            slots[slot] = code, place
        directory += [start + len(records) if table else 0, len(slots)]
        records += np.array(slots, "<u4").tobytes()
    end = start + len(records)
    header = struct.pack("<4s5I", b"CQDB", end + 4 * len(places), 0, 0x62445371, len(places), end)
    return header + np.array(directory, "<u4").tobytes() + records + np.array(places, "<u4").tobytes()


def _hash(key):
    """Bob Jenkins's lookup3, with the seed 0."""

    def turned(word, bits):
        return (word << bits | word >> 32 - bits) & _WORD

    a = b = c = 0xDEADBEEF + len(key) & _WORD
    for at in range(0, len(key), 12):
        if at:
            for bits in (4, 6, 8, 16, 19, 4):
                a, b, c = b, c + b & _WORD, a - c & _WORD ^ turned(c, bits)
        x, y, z = struct.unpack("<3I", key[at : at + 12].ljust(12, b"\0"))
        a, b, c = a + x & _WORD, b + y & _WORD, c + z & _WORD
    for bits in (14, 11, 25, 16, 4, 14, 24):
        a, b, c = b, (c ^ b) - turned(b, bits) & _WORD, a
    return b
