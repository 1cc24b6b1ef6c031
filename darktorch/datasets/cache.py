"""A disk cache of parse results, stored outside the data set and invalidated when any input file changes."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from darktorch.files import MEGABYTE, write_atomically

# Below both thresholds, parsing takes under a second and is not cached.
MIN_FILES = 2000
MIN_BYTES = 32 * MEGABYTE
MIN_DECODED_IMAGES = 50  # replaces MIN_FILES for results that depend on pixels
MAX_CACHE_ENTRIES = 128  # A data set with three splits has up to ten.

type ParseResult = tuple[np.ndarray, Any]  # a structured array and JSON-serializable metadata


def _get_file_signature(path: str) -> tuple[int, int, int]:
    """Return the size, mtime and ctime of `path`, or zeros if it is inaccessible."""
    try:
        status = os.stat(path)  # noqa: PTH116 (called for every file of the data set)
    except OSError:
        return 0, 0, 0
    # The ctime detects edits by tools that restore the mtime.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def hash_arrays(*arrays: np.ndarray) -> str:
    """Return a digest of the shapes and values of `arrays`, for the namespace of a result that depends on them."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(repr(array.shape).encode() + array.tobytes())
    return hasher.hexdigest()


def parse_with_cache(
    namespace: str,
    files: Sequence[str],
    parse: Callable[[], ParseResult],
    is_valid: Callable[[ParseResult], bool] = bool,
    uses_pixels: bool = False,
) -> ParseResult:
    """Return the result of `parse`, from the cache if possible.

    Args:
        namespace: Distinguishes different parsers of the same files in the cache key.
        files: The input files. The result must depend only on `namespace` and their contents.
        parse: Computes the result on a cache miss.
        is_valid: Returns false to reject a cached result, such as one that records a transient read error.
        uses_pixels: The result is computed from decoded images, which is slow enough to cache for fewer files.
    """
    # The source files that compute the results are part of the key, so that an upgrade invalidates the cache.
    package_directory = Path(__file__).parents[1]
    source_files = sorted(
        str(path) for name in ("datasets", "imaging") for path in (package_directory / name).rglob("*.py")
    )
    signatures = np.fromiter(chain.from_iterable(map(_get_file_signature, (*source_files, *files))), np.int64).reshape(
        -1, 3
    )
    min_file_count = MIN_DECODED_IMAGES if uses_pixels else MIN_FILES
    if len(files) < min_file_count and (len(files) != 1 or signatures[-1, 0] < MIN_BYTES):
        return parse()
    key = hashlib.sha256(os.fsencode("\n".join([namespace, *files])) + signatures.tobytes()).hexdigest()[:32]
    from platformdirs import user_cache_dir  # Absent from an inference-only install, which imports this module.

    cache_directory = Path(os.environ.get("DARKTORCH_CACHE") or user_cache_dir("darktorch"))
    entry_path = cache_directory / f"records-{key}.npz"
    with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(entry_path, allow_pickle=False) as entry:
        cached_result = entry["table"], json.loads(entry["metadata"].tobytes())
        if is_valid(cached_result):
            with suppress(OSError):
                os.utime(entry_path)  # The least recently used entries are evicted.
            return cached_result
    table, metadata = parse()
    encoded_metadata = json.dumps(metadata).encode()
    with suppress(OSError):  # An unwritable cache affects only speed.
        with write_atomically(entry_path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, table=table, metadata=np.frombuffer(encoded_metadata, np.uint8))
        entry_paths = sorted(cache_directory.glob("records-*.npz"), key=lambda path: path.stat().st_mtime)
        for evicted_path in entry_paths[:-MAX_CACHE_ENTRIES]:
            evicted_path.unlink()
    return table, metadata
