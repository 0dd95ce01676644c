"""Limits on the ratio of a file's declared size to its stored size."""

# The compression ratio of channels and weights is below 10, and higher if most samples are zero.
MAX_COMPRESSION_RATIO = 256
# Allowed at any stored size: a small array may be unallocated, or constant with a ratio of 1,032.
SIZE_ALLOWANCE_BYTES = 2**24


def compute_size_limit(stored_bytes: int) -> int:
    """Return the maximum decompressed size, in bytes, of `stored_bytes` of compressed data."""
    return SIZE_ALLOWANCE_BYTES + MAX_COMPRESSION_RATIO * stored_bytes


def validate_declared_size(description: str, declared_bytes: int, stored_bytes: int) -> None:
    """Raise a `ValueError` if `declared_bytes` exceeds `compute_size_limit(stored_bytes)`."""
    if declared_bytes > compute_size_limit(stored_bytes):
        raise ValueError(
            f"{description} ({declared_bytes:,} bytes), over {MAX_COMPRESSION_RATIO} times its "
            f"stored size of {stored_bytes:,} bytes. Expected at most "
            f"{compute_size_limit(stored_bytes):,} bytes. If the file is valid, save it without "
            "compression"
        )
