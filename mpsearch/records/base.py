"""The base of records that are stored as JSON."""

import base64
import zlib
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, ValidationError, WithJsonSchema

from mpsearch.records.assignment import Assignment
from mpsearch.records.errors import hide_passwords
from mpsearch.records.formats import Floats


class Record(BaseModel):
    """A record is frozen, holds only finite numbers, and ignores keys that a later release may add."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)


def _pack(values: Floats) -> str:
    return base64.b64encode(zlib.compress(values.astype("<f8").tobytes())).decode()


def _unpack(value: Any) -> Floats:
    if isinstance(value, str):
        value = np.frombuffer(zlib.decompress(base64.b64decode(value)), "<f8")
    return np.array(value, np.float64)


def _unpack_keys(value: Any) -> frozenset[int]:
    if not isinstance(value, str | frozenset):
        raise ValueError("give the keys as mpsearch wrote them")
    return frozenset(np.frombuffer(base64.b64decode(value), "<u4").tolist() if isinstance(value, str) else value)


PackedKeys = Annotated[
    frozenset[int],
    PlainValidator(_unpack_keys),
    PlainSerializer(lambda keys: base64.b64encode(np.array(sorted(keys), "<u4").tobytes()).decode()),
    WithJsonSchema({"type": "string", "contentEncoding": "base64"}),
]
"""The first 32 bits of the hashes of some inputs."""
PackedFloats = Annotated[Floats, PlainValidator(_unpack), PlainSerializer(_pack)]
PackedAssignment = Annotated[
    Assignment,
    PlainValidator(lambda value: Assignment.decode(value) if isinstance(value, str) else value),
    PlainSerializer(Assignment.encode),
]


def explain(error: ValidationError) -> str:
    """Pydantic's first complaint as one sentence."""
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        return message
    # However a storage was written, it may hold a password.
    is_shown = first["type"] not in ("missing", "value_error") and first["loc"][0] != "storage"
    given = f", not {hide_passwords(repr(first['input'])):.80}" if is_shown else ""
    return f"{'.'.join(map(str, first['loc']))}: {message[0].lower()}{message[1:]}{given}"
