"""A bounded memory of words and their ids, in front of any engine that treats words independently.

A word starts at each space that follows a character other than whitespace, so it carries the whitespace
before it. All threads share one table. Entries are only ever added, by one thread at a time, so readers
need no lock. A full table is replaced by an empty one.
"""

import threading

import numpy as np

from meshfeed.core.columns import Ragged, Text, offsets_of
from meshfeed.core.kernels import copy_runs, kernel
from meshfeed.core.memory import allocate
from meshfeed.text.tokenizers.base import Engine
from meshfeed.text.tokenizers.intrinsics import (
    acquire,
    below,
    copy_64,
    count_ones,
    inlined,
    load,
    prefetch,
    release,
    store,
    trailing_zeros,
)

FIRST_SLOTS, MOST_SLOTS = 1 << 16, 1 << 22  # with their records, 2 MiB and 112 MiB
RECORD_BYTES_A_SLOT = 20
LONGEST_WORD = 255
MOST_IDS_A_BYTE = 3
MARGIN = 128  # kernels read and write whole vectors, a little past the ends of their data
BATCH = 256  # words whose cache misses overlap

# A slot holds, from its low bits up: the record's place in units of 4 bytes, the number of ids, and a
# tag made of the word's length and part of its hash. A record holds the word's bytes, then its ids.
COUNT_SHIFT, TAG_SHIFT, HASH_SHIFT = 26, 36, 44
HEAD_MASKS = np.array([[255 * (i < n) for i in range(24)] for n in range(25)], np.uint8).view("<i8")


class _Table:
    def __init__(self, slots: int) -> None:
        # Filled now, so that memory use is flat from here on.
        self.slots = np.full(slots, 0, np.int64)
        self.records = np.full(slots * RECORD_BYTES_A_SLOT, 0, np.uint8)
        self.used = np.array([0, MARGIN])  # slots, and bytes of records


class Memo:
    """With `cut_at_newlines`, a line feed starts a word just as a space does."""

    def __init__(self, *, cut_at_newlines: bool) -> None:
        self._newline = ord("\n" if cut_at_newlines else " ")
        self._table, self._writing = _Table(FIRST_SLOTS), threading.Lock()

    def encode(self, resolve: Engine, texts: Text) -> tuple[Ragged, np.ndarray]:
        """Act as the engine `resolve`, but ask it only about new words."""
        text, bounds = padded(texts)
        table, size = self._table, len(text)
        known, known_offsets = np.empty(MOST_IDS_A_BYTE * size, np.int32), np.empty_like(bounds)
        gaps = np.empty((size // 2 + len(texts), 3), np.int64)
        count = _look_up(text, bounds, self._newline, table.slots, table.records, known, known_offsets, gaps)
        starts, lengths, places = gaps[:count].T.copy()
        new, unsure = self._learn(resolve, Text(text, starts, lengths))

        # Copy the known ids, and fill the gaps between them.
        shifts, runs = offsets_of(new.lengths), np.concatenate([[0], places, known_offsets[-1:]])
        ids = allocate((int(runs[-1] + shifts[-1]),), np.int32)
        copy_runs(known, runs[:-1], np.diff(runs), ids, runs[:-1] + shifts)
        copy_runs(new.values, new.starts, new.lengths, ids, places + shifts[:-1])
        offsets = known_offsets + shifts[np.searchsorted(starts, bounds)]
        return Ragged.from_offsets(ids, offsets), np.unique(
            np.searchsorted(bounds, starts[unsure], "right") - 1
        )

    def _learn(self, resolve: Engine, words: Text) -> tuple[Ragged, np.ndarray]:
        """The ids of some words, and a mask of those that only the library can encode."""
        if not len(words):
            return Ragged(np.empty(0, np.int32), words.starts, words.lengths), np.zeros(0, bool)
        firsts, numbers = _distinct(words.values, words.starts, words.lengths)
        words = words.take(firsts)
        ids, left = resolve(words)
        unsure = np.zeros(len(words), bool)
        unsure[left] = True
        entries = words.values, words.starts, words.lengths, ids.values, ids.starts, ids.lengths, unsure
        with self._writing:
            while not _insert(*entries, self._table.slots, self._table.records, self._table.used):
                was_largest = len(self._table.slots) == MOST_SLOTS
                self._table = _Table(MOST_SLOTS)
                if was_largest:
                    break
        return ids.take(numbers), unsure[numbers]


def padded(texts: Text) -> tuple[np.ndarray, np.ndarray]:
    """The texts end to end between two margins, and their n + 1 boundaries."""
    bounds = offsets_of(texts.lengths) + MARGIN
    text = allocate((int(bounds[-1]) + MARGIN,), np.uint8)
    text[:MARGIN] = text[-MARGIN:] = 0
    copy_runs(texts.values, texts.starts, texts.lengths, text, bounds[:-1])
    return text, bounds


@inlined
def hash_word(text: np.ndarray, start: int, length: int) -> int:
    """Nearly every word fits the first 24 bytes, which take no branch."""
    head = np.uint64(min(length, 24))
    bits = (load(text, start, 0) & HEAD_MASKS[head, 0]) * 0x2545F4914F6CDD1D + length
    bits ^= (bits >> 29) + (load(text, start + 8, 0) & HEAD_MASKS[head, 1]) * 0x5851F42D4C957F2D
    bits += (load(text, start + 16, 0) & HEAD_MASKS[head, 2]) * 0x369DEA0F31A53F85
    for i in range(24, length, 8):
        bits = (bits ^ (bits >> 29) ^ load(text, start + min(i, length - 8), 0)) * 0x2545F4914F6CDD1D
    bits = (bits ^ (bits >> 32)) * 0x5851F42D4C957F2D
    return bits ^ ((bits >> 32) & 0xFFFFFFFF)


@inlined
def same_word(text: np.ndarray, start: int, other: np.ndarray, place: int, length: int) -> bool:
    head = np.uint64(min(length, 24))
    bits = (load(text, start, 0) ^ load(other, place, 0)) & HEAD_MASKS[head, 0]
    bits |= (load(text, start + 8, 0) ^ load(other, place + 8, 0)) & HEAD_MASKS[head, 1]
    bits |= (load(text, start + 16, 0) ^ load(other, place + 16, 0)) & HEAD_MASKS[head, 2]
    for i in range(24, length, 8):
        if load(text, start + min(i, length - 8), 0) != load(other, place + min(i, length - 8), 0):
            return False
    return bits == 0


@inlined
def _word_starts(text: np.ndarray, at: int, newline: int) -> int:
    """A bit for each of the next 64 bytes that starts a word."""
    spaces = below(text, at, 0x21) & ~below(text, at, 0x20)
    spaces |= below(text, at, newline + 1) & ~below(text, at, newline)
    # All whitespace beyond ASCII starts with the byte C2, E1, E2 or E3.
    after_space = below(text, at - 1, 0x21) | (below(text, at - 2, 0xC3) & ~below(text, at - 2, 0xC2))
    after_space |= below(text, at - 3, 0xE4) & ~below(text, at - 3, 0xE1)
    return spaces & ~after_space


@inlined
def _find(slots: np.ndarray, bits: int, length: int) -> tuple[int, int, int]:
    """A word's tag, and the place and contents of the first slot that is empty or has that tag."""
    tag, last = (bits >> HASH_SHIFT << 8) | (length & 255), 8 * len(slots) - 8
    place = bits & last
    slot = acquire(slots, place, 0)
    while slot >> TAG_SHIFT != tag and slot != 0:
        place = (place + 8) & last
        slot = acquire(slots, place, 0)
    return tag, place, slot


@kernel
def _look_up(
    text: np.ndarray,
    bounds: np.ndarray,
    newline: int,
    slots: np.ndarray,
    records: np.ndarray,
    ids: np.ndarray,
    offsets: np.ndarray,
    gaps: np.ndarray,
) -> int:
    """Write the known words' ids and each text's offset in them. Count the other words, and list in
    `gaps` their start, their length and the place where their ids belong."""
    cuts, found = np.empty(BATCH + MARGIN, np.int64), np.empty(BATCH + MARGIN, np.int64)
    cuts[0] = at = bounds[0]
    end, next_row, row, written, missing = bounds[-1], 0, 0, 0, 0
    while at <= end:
        count = 0
        while at <= end and count < BATCH:
            bits = _word_starts(text, at, newline)
            while next_row < len(bounds) and bounds[next_row] < at + 64:
                bits |= 1 << (bounds[next_row] - at)
                next_row += 1
            bits &= -2 if at == MARGIN else -1
            total = count + count_ones(bits)
            while count < total:  # twelve at a time, needed or not, is a branch that predicts well
                for i in range(12):
                    store(cuts, 8 * (count + i + 1), at + trailing_zeros(bits))
                    bits &= bits - 1
                count += 12
            count, at = total, at + 64

        for i in range(count):
            found[i] = hash_word(text, cuts[i], cuts[i + 1] - cuts[i])
            prefetch(slots, found[i] & (8 * len(slots) - 8), 0)
        for i in range(count):
            found[i] = _find(slots, found[i], cuts[i + 1] - cuts[i])[2]
            record = 4 * (found[i] & ((1 << COUNT_SHIFT) - 1))
            prefetch(records, record, 0)
            prefetch(records, record + 39, 0)
        for i in range(count):
            start, length, slot = cuts[i], cuts[i + 1] - cuts[i], found[i]
            while load(bounds, 8 * row, 0) == start:
                offsets[row] = written
                row += 1
            record = 4 * (slot & ((1 << COUNT_SHIFT) - 1))
            if slot != 0 and length <= LONGEST_WORD and same_word(text, start, records, record, length):
                source = np.int64(records.ctypes.data) + record + ((length + 3) & -4)
                number = (slot >> COUNT_SHIFT) & ((1 << (TAG_SHIFT - COUNT_SHIFT)) - 1)
                copy_64(ids, 4 * written, source)
                for done in range(16, number, 16):
                    copy_64(ids, 4 * (written + done), source + 4 * done)
                written += number
            else:
                gaps[missing, 0], gaps[missing, 1], gaps[missing, 2] = start, length, written
                missing += 1
        cuts[0] = cuts[count]
    offsets[row:] = written
    return missing


@kernel
def _distinct(text: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first occurrence of each distinct word, and each word's number among those."""
    size = 2
    while size < 2 * len(starts):
        size *= 2
    table, count = np.zeros(size, np.int64), 0
    firsts, numbers = np.empty(len(starts), np.int64), np.empty(len(starts), np.int64)
    for word in range(len(starts)):
        place = hash_word(text, starts[word], lengths[word]) & (size - 1)
        while table[place]:
            other = firsts[table[place] - 1]
            if lengths[other] == lengths[word] and same_word(
                text, starts[word], text, starts[other], lengths[word]
            ):
                break
            place = (place + 1) & (size - 1)
        if not table[place]:
            firsts[count] = word
            table[place] = count = count + 1
        numbers[word] = table[place] - 1
    return firsts[:count], numbers


@kernel
def _insert(
    text: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    ids: np.ndarray,
    id_starts: np.ndarray,
    counts: np.ndarray,
    skipped: np.ndarray,
    slots: np.ndarray,
    records: np.ndarray,
    used: np.ndarray,
) -> bool:
    """Add words to the table. False if it is full."""
    for word in range(len(starts)):
        if word + 8 < len(starts):
            prefetch(slots, hash_word(text, starts[word + 8], lengths[word + 8]) & (8 * len(slots) - 8), 0)
        start, length, count = starts[word], lengths[word], counts[word]
        if skipped[word] or length > LONGEST_WORD or count > MOST_IDS_A_BYTE * length:
            continue
        record, key_bytes = used[1], (length + 3) & -4
        if 2 * used[0] >= len(slots) or record + key_bytes + 4 * count + MARGIN > len(records):
            return False
        tag, place, slot = _find(slots, hash_word(text, start, length), length)
        if slot == 0:
            for i in range(0, length, 8):
                store(records, record + i, load(text, start + i, 0))
            for i in range(count):
                store(records, record + key_bytes + 4 * i, ids[id_starts[word] + i])
            release(slots, place, tag << TAG_SHIFT | count << COUNT_SHIFT | record // 4)
            used[0], used[1] = used[0] + 1, record + key_bytes + 4 * count
    return True
