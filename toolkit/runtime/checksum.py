"""The checksum embedded in an exported file, which detects corruption and later edits."""

import hashlib

CARD_KEY = "toolkit"
CHECKSUM_KEY = "toolkit.sha256"
CHECKSUM_PLACEHOLDER = "?" * 64


def embed_checksum(data: bytes) -> bytes:
    """Replace the last `CHECKSUM_PLACEHOLDER` in the serialized model `data` with the SHA-256 of `data`."""
    prefix, _, suffix = data.rpartition(CHECKSUM_PLACEHOLDER.encode())
    return prefix + hashlib.sha256(data).hexdigest().encode() + suffix


def is_checksum_valid(data: bytes, checksum: str) -> bool:
    """Whether `checksum` is the SHA-256 of `data` with the placeholder restored."""
    prefix, _, suffix = data.rpartition(checksum.encode() or b"?")
    return hashlib.sha256(prefix + CHECKSUM_PLACEHOLDER.encode() + suffix).hexdigest() == checksum
