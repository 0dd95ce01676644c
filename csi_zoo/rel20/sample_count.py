"""The minimum size of a data set from which a statistic of SGCS is estimated."""

from csi_zoo.data import Dataset


def validate_sample_count(data: Dataset, min_count: int, parameter_name: str) -> None:
    """Raise a `ValueError` if `data` has fewer than `min_count` distinct samples or sequences."""
    hashes: set[int] = set()
    for chunk in data.iterate_chunks():
        hashes.update(hash(sample.tobytes()) for sample in chunk.samples)
        if len(hashes) >= min_count:
            return
    raise ValueError(
        f"`{parameter_name}` needs at least {min_count} distinct samples, and a sequence is one "
        f"sample. Received {len(hashes)} in {data!r}."
    )
