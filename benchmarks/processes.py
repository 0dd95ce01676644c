"""Runs a function on another Keras backend, which requires a new interpreter."""

import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch


def call_on_backend(backend: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)` from a child process with `KERAS_BACKEND=backend`."""
    with (
        patch.dict(os.environ, KERAS_BACKEND=backend),
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        return pool.submit(function, *arguments).result()
