"""The samples of one flag, each under the hash of its values. They wait in a temporary file, and so take no memory."""

import hashlib
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpsearch.records.signature import CaseInput, Sample, extras_of
from mpsearch.system.files import writing


def _bytes_of(sample: Sample) -> Iterator[bytes | memoryview]:
    for name, array in sample.items():
        yield f"{name} {array.dtype.name} {array.shape}".encode()
        yield repr(array.tolist()).encode() if array.dtype.hasobject else np.ravel(array).view("u1").data


def digest(sample: Sample) -> str:
    """Hashes the values as the model gets them, so that the hash does not depend on the files' form."""
    return hashlib.sha256(b"".join(_bytes_of(sample))).hexdigest()


class Entry(NamedTuple):
    name: str
    number: int
    """The sample's place among those that were given."""
    offset: int


class Pool:
    """A sample that is given twice is kept once."""

    def __init__(self, samples: Iterable[tuple[str, Sample]] = ()) -> None:
        self.entries: dict[str, Entry] = {}
        """By id, in the order in which the samples were given."""
        self.outlines: list[tuple[str, Sample]] = []
        """The id of every sample that was given, and its arrays, of which the large ones keep only their shapes."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the pool)
        weakref.finalize(self, self._file.close)
        self.values, self.hashes, self.extras = (hashlib.sha256() for _ in range(3))
        """Hashes of all the values, of the samples' own hashes, and of the arrays beside the inputs."""
        for number, (name, sample) in enumerate(samples):
            self.hashes.update((whole := digest(sample)).encode())
            for found, arrays in ((self.values, sample), (self.extras, extras_of(sample))):
                for chunk in _bytes_of(arrays):
                    found.update(chunk)
            self.outlines.append((key := whole[:16], {name: _outline(array) for name, array in sample.items()}))
            if key not in self.entries:
                self.entries[key] = Entry(name, number, self._file.tell())
                with writing(Path(tempfile.gettempdir())):
                    pickle.dump(sample, self._file)
                    self._file.flush()

    @property
    def ids(self) -> list[str]:
        """In the order of the hashes, which the order of the files cannot bias."""
        return sorted(self.entries)

    def __getitem__(self, key: str) -> CaseInput:
        self._file.seek(self.entries[key].offset)
        return CaseInput(self.entries[key].name, "sample", pickle.load(self._file), id=key)


def _outline(array: np.ndarray) -> np.ndarray:
    """Short vectors are kept, since they may be shapes."""
    return array.copy() if array.ndim <= 1 and array.size <= 64 else np.broadcast_to(np.int8(0), array.shape)
