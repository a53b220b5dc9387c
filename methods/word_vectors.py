"""A vector for each class: from the words of its name, or learned when there is no file of word vectors."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plbench import InputError, register_group
from plbench.methods.vector_files import Entry, folded, locate, read_entries
from plbench.toolkit import count, some, user_path

register_group("graph", ["ml-gcn", "ssgrl", "sst", "hst", "sarb", "dsrb"])

# The size of GloVe's vectors, and about the spread of their values.
_LEARNED_SIZE, _LEARNED_SPREAD = 300, 0.4
# Among millions of rare words, nearly any misspelling has two parts.
_COMMON_WORDS = 100_000


def class_vectors(*, class_names: Sequence[str], glove: str | None = None) -> dict[str, Any]:
    """The `prepare` step of the graph models."""
    if glove is None:
        return {"note": "learned class embeddings, not GloVe"}
    file, member = locate(user_path(glove).absolute())
    status = file.stat()
    vectors, note = _look_up(file, member, tuple(class_names), (status.st_size, status.st_mtime_ns))
    return {"vectors": vectors.copy(), "note": note}


class ClassEmbeddings(nn.Module):
    """`vectors` [C, size]: frozen if they came from a file, learned otherwise."""

    def __init__(self, num_classes: int, prepared: Mapping[str, Any]) -> None:
        super().__init__()
        if "vectors" in prepared:
            self.vectors: Tensor = nn.Buffer(torch.tensor(prepared["vectors"]))
        else:
            self.vectors = nn.Parameter(_LEARNED_SPREAD * torch.randn(num_classes, _LEARNED_SIZE))
        self.size = self.vectors.shape[1]


@functools.lru_cache(maxsize=4)  # six methods may ask for one large file
def _look_up(file: Path, member: str | None, names: tuple[str, ...], version: object) -> tuple[np.ndarray, str]:
    entries = _best_entries(file, member, names)
    guesses: dict[str, str] = {}
    readings = [_read_name(name, entries, guesses) for name in names]
    composed = [name for name, reading in zip(names, readings, strict=True) if len(reading) != 1]
    if len(composed) > 1 and len({re.sub(r"\d+", "", name) for name in names}) == 1:
        raise InputError(
            f"The classes are numbered, not named ({some(names, 3)}), so the words of {file} say nothing about them. "
            f"Give a file with a line for each, starting like '{names[0].replace(' ', '_')} ', "
            "or leave out glove to learn the embeddings."
        )
    if missing := [name for name, reading in zip(names, readings, strict=True) if not reading]:
        raise InputError(
            f"{file} has no vector for {len(missing):,} of the classes: {some([repr(name) for name in missing], 10)}. "
            "Rename them, add a line for each (its name, then its numbers), or leave out glove to learn the embeddings."
        )
    vectors = np.stack([np.mean([entry.vector for entry in reading], axis=0) for reading in readings])
    note = f"word vectors of {count(vectors.shape[1], 'dimension')}"
    if guesses:
        note += f", reading {some([f'{word} as {parts}' for word, parts in guesses.items()])}"
    if twins := sum(number for number in Counter(vector.tobytes() for vector in vectors).values() if number > 1):
        note += f"; {twins:,} classes share theirs with another"
    return vectors, note


def _best_entries(file: Path, member: str | None, names: Sequence[str]) -> dict[str, Entry]:
    """By folded word. Lower case wins, since in a cased file Apple is the company; then the commonest spelling."""
    wanted = {spelling for name in names for spelling in _spellings(name)}
    for word in (word for name in names for word in _words(name)):
        wanted.update(_spellings(word), *_halves(word))
    entries: dict[str, Entry] = {}
    unsettled = {_spellings(name)[0] for name in names}
    with closing(read_entries(file, member, wanted)) as candidates:
        for entry in candidates:
            key = folded(entry.word)
            if key not in entries or (entry.is_lower and not entries[key].is_lower):
                entries[key] = entry
            if entry.is_lower:
                unsettled.discard(key)
            if not unsettled:
                break
    return entries


def _read_name(name: str, entries: Mapping[str, Entry], guesses: dict[str, str]) -> list[Entry]:
    """The entries whose mean stands for a class: its whole name, or else each of its words. Empty if one is missing."""
    if whole := _find(name, entries):
        return whole
    words = [_find(word, entries) or _find_halves(word, entries, guesses) for word in _words(name)]
    return [entry for word in words for entry in word] if all(words) else []


def _find(text: str, entries: Mapping[str, Entry]) -> list[Entry]:
    return [entries[spelling] for spelling in _spellings(text) if spelling in entries][:1]


def _find_halves(word: str, entries: Mapping[str, Entry], guesses: dict[str, str]) -> list[Entry]:
    """Of the ways to cut a word like "pottedplant" in two, the one whose rarer half is commonest."""
    cuts = [[entries[half] for half in halves] for halves in _halves(word) if all(half in entries for half in halves)]
    by_rarity = {max(entry.line for entry in cut): cut for cut in reversed(cuts)}  # the first cut wins a tie
    if not by_rarity or min(by_rarity) > _COMMON_WORDS:
        return []
    best = by_rarity[min(by_rarity)]
    guesses[word] = " ".join(entry.word for entry in best)
    return best


def _spellings(text: str) -> list[str]:
    """As written, with underscores for spaces as in word2vec's phrases, and without accents."""
    written = " ".join(folded(text).split())
    plain = "".join(letter for letter in unicodedata.normalize("NFD", written) if not unicodedata.combining(letter))
    return [written, written.replace(" ", "_"), folded(plain)]


def _words(name: str) -> list[str]:
    name = re.sub(r"['\u2019]s\b", "", unicodedata.normalize("NFC", name))
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)
    # Not \W, which would cut at the vowel signs of Indic scripts.
    return folded("".join(" " if unicodedata.category(letter)[0] in "PS" else letter for letter in name)).split()


def _halves(word: str) -> list[tuple[str, str]]:
    return [(word[:cut], word[cut:]) for cut in range(2, len(word) - 1)] if word.isalpha() else []
