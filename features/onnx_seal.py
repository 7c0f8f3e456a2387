"""The checksum of an ONNX file that Patchmill exported.

Protobuf keeps only the last value of a field that occurs more than once. The checksum is such an earlier value of
`producer_name`. So readers pass over it, and a tool that saves the model again leaves no stale checksum behind.
"""

import xxhash

PRODUCER = "patchmill"
MARK = b"patchmill checksum "


def sealed(model: bytes) -> bytes:
    """Both ends carry the checksum, so that damage to one of them cannot pass for another program's file."""
    seal = _producer_name(MARK + xxhash.xxh3_64_hexdigest(model).encode())
    return seal + model + seal + _producer_name(PRODUCER.encode())


def _producer_name(value: bytes) -> bytes:
    """Field 2 of a ModelProto, for a value of under 128 bytes."""
    return bytes([0x12, len(value)]) + value


HEAD = len(_producer_name(MARK)) + 16
TAIL = len(sealed(b"")) - HEAD


def has_seal(file: bytes) -> bool:
    return MARK in file[:HEAD] or MARK in file[-TAIL:]


def is_damaged(file: bytes) -> bool:
    return has_seal(file) and file != sealed(file[HEAD:-TAIL])
