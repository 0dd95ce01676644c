"""Merges the results of jobs that simulated different drops."""

import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from csi_zoo.core.storage import PathLike
from csi_zoo.system.results import ETYPE2_NAME, SystemResults, load_results

# The names of the codecs that have no weights, so that the name identifies them.
_WEIGHTLESS_NAME = re.compile(
    rf"{ETYPE2_NAME.pattern}|Type I mode \d, \d+ bits|ideal CSI|wideband eigenvector"
)


def merge_results(parts: Iterable[SystemResults | PathLike]) -> SystemResults:
    """Merge jobs with the same settings and different drops into the result of a single run.

    Args:
        parts: Results or their files. All must list the same codecs in the same order. A codec is
            identified by its name and its fingerprint, or in a file of version 1 by its name.
    """
    parts = [parts] if isinstance(parts, str | os.PathLike | SystemResults) else parts
    jobs = [part if isinstance(part, SystemResults) else load_results(part) for part in parts]
    if not jobs:
        raise ValueError("`parts` must contain at least one result. Received an empty list.")
    _validate_same_settings(jobs)
    drops = [drop for job in jobs for drop in job.drops]
    drops.sort(key=lambda drop: (drop.seed, drop.index))
    merged_results = replace(next((job for job in jobs if job.fingerprints), jobs[0]), drops=drops)
    _validate_same_codecs(jobs)
    return merged_results


def _validate_same_settings(jobs: list[SystemResults]) -> None:
    expected, *other_settings = map(_collect_settings, jobs)
    for actual in other_settings:
        for name in expected:
            if actual[name] != expected[name]:
                raise ValueError(
                    f"The results in `parts` differ in `{name}`, so they cannot be merged. "
                    f"Expected {expected[name]!r}. Received: {actual[name]!r}"
                )


def _collect_settings(job: SystemResults) -> dict[str, Any]:
    other_settings = {"codecs": job.names, "sionna_version": job.sionna_version}
    return vars(job.scenario) | vars(job.network) | other_settings


def _validate_same_codecs(jobs: list[SystemResults]) -> None:
    """Compare the fingerprints of `jobs`, whose `names` are equal."""
    job_fingerprints = [job.fingerprints for job in jobs if job.fingerprints]
    for index, name in enumerate(jobs[0].names):
        fingerprints = [x[index] for x in job_fingerprints]
        if not all(fingerprints[0].matches(x) for x in fingerprints[1:]):
            raise ValueError(
                f"`parts` cannot be merged: codec {index}, {name!r}, has different "
                "fingerprints. Use the same weights and search settings in every job."
            )
        if len(jobs) > max(1, len(fingerprints)) and not _WEIGHTLESS_NAME.fullmatch(name):
            warnings.warn(
                f"A throughput file of version 1 does not identify the weights of {name!r}, so "
                "that codec is matched by its name.",
                stacklevel=3,
            )
