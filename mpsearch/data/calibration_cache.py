"""TensorRT's calibration cache: a header, and then a line with the INT8 scale of each tensor."""

import math
import re
import struct
from collections.abc import Iterable
from pathlib import Path

from mpsearch.records.errors import InputError
from mpsearch.records.formats import FORMATS, INT8
from mpsearch.records.manifest import Scale
from mpsearch.system.files import read_text

_HEADER = "TRT-8601-EntropyCalibration2"
_LINE = re.compile(r"(.+):\s*([0-9a-fA-F]{1,8})")


def read_cache(path: Path) -> dict[str, float]:
    """A tensor whose scale is 0 or infinite, as that of a mask is, is left out."""
    lines = [(number, line.strip()) for number, line in enumerate(read_text(path).splitlines(), 1) if line.strip()]
    if not lines or not lines[0][1].startswith("TRT-"):
        raise InputError(f"{path} is not a TensorRT calibration cache, whose first line is like {_HEADER}.")
    scales: dict[str, float] = {}
    for number, line in lines[1:]:
        if (found := _LINE.fullmatch(line)) is None:
            raise InputError(f"{path}, line {number}: cannot read '{line:.80}'. Each line is like `input: 3c010204`.")
        (scale,) = struct.unpack(">f", bytes.fromhex(found[2].zfill(8)))
        if scale < 0 or abs(scales.setdefault(found[1], scale) - scale) > 0:
            problem = "a negative scale" if scale < 0 else "two different scales"
            raise InputError(f"{path}, line {number}: '{found[1]}' has {problem}. Mend it, or calibrate again.")
    return {name: scale for name, scale in scales.items() if 0 < scale < math.inf}


def to_cache(scales: Iterable[Scale]) -> str:
    """A cache has one range for a tensor, as an INT8 scale. It has no smoothing, and no scales of weights."""
    steps = {
        item.tensor: item.scale * FORMATS[item.precision].largest / FORMATS[INT8].largest
        for item in map(Scale.without_smoothing, scales)
        if not isinstance(item.scale, tuple)
    }
    if broken := [name for name in steps if [name] != name.strip().splitlines()]:
        raise InputError(f"A calibration cache cannot hold the name {broken[0]!r}. Rename that tensor.")
    return "".join([f"{_HEADER}\n", *(f"{name}: {struct.pack('>f', x).hex()}\n" for name, x in steps.items())])
