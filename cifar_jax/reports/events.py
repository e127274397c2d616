"""TensorBoard's event files, as far as scalars need them.

tensorboardX would be shorter, but importing it imports PyTorch wherever that is installed.
Field numbers are those of TensorBoard's event.proto and summary.proto.
"""

import struct
import time
from collections.abc import Mapping

import google_crc32c

_VARINT, _DOUBLE, _BYTES, _FLOAT = 0, 1, 2, 5  # protobuf's wire types


def file_start() -> bytes:
    """The format's version, and a session start, on which a viewer drops what it read before."""
    started = _field(1, _VARINT, _varint(1))
    return _event(_field(3, _BYTES, b"brain.Event:2")) + _event(_field(7, _BYTES, started))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    summary = b""
    for tag, value in values.items():
        pair = _field(1, _BYTES, tag.encode()) + _field(2, _FLOAT, struct.pack("<f", value))
        summary += _field(1, _BYTES, pair)
    return _event(_field(2, _VARINT, _varint(step)) + _field(5, _BYTES, summary))


def _event(fields: bytes) -> bytes:
    """One record: a length and a message, each followed by its checksum."""
    message = _field(1, _DOUBLE, struct.pack("<d", time.time())) + fields
    return _checked(struct.pack("<Q", len(message))) + _checked(message)


def _checked(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    return content + struct.pack("<I", masked)


def _field(number: int, wire_type: int, content: bytes) -> bytes:
    length = _varint(len(content)) if wire_type == _BYTES else b""
    return _varint(number << 3 | wire_type) + length + content


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 128)
    return bytes([low + 128]) + _varint(rest) if rest else bytes([low])
