"""Makes sure that a model finds only the blocks that its very own weights computed.

A fingerprint knows a model's files by their paths, sizes and times, all of which other weights can have too.
So a block's key also covers a digest of the files' contents. Each file is read for that once, and a note
keeps the result for as long as the system vouches that the file is unchanged.

The first release keyed blocks by the fingerprint alone. One set of weights, the heir, may go on using those
keys. It is chosen once, and only if there is evidence that it computed the blocks.
"""

import hashlib
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from tokenloom.cache import files
from tokenloom.cache.disk import DiskTier
from tokenloom.cache.notes import DIGEST_BYTES, Notes
from tokenloom.cache.prefix import Entry, block_key, first_key, tagged
from tokenloom_weights.weight_file import WeightFile

# A file's times come from a clock that ticks. A second write within one tick would leave them as they are.
TICK_SECONDS = 0.05
NO_HEIR = bytes(DIGEST_BYTES)

log = logging.getLogger(__name__)


def bound_to_contents(fingerprint: bytes, weights: Sequence[WeightFile], disk: DiskTier, tag: bytes) -> bytes:
    """What the model's keys are to start from. `tag` is that of its layers that keep every token."""
    notes = disk.notes
    with ThreadPoolExecutor(thread_name_prefix="tokenloom-digest") as readers:
        digests = list(filter(None, readers.map(partial(digest_of, notes=notes), weights)))
    if len(digests) < len(weights):
        log.warning("The weights changed while they were loaded. Start again to use the saved cache.")
        return secrets.token_bytes(DIGEST_BYTES)
    contents, subject = hashlib.sha256(b"".join(digests)).digest(), f"the heir of {fingerprint.hex()}"
    if (heir := notes.read(subject)) is None:
        used = earliest_use(disk.folder, fingerprint, tag)
        computed_them = used is not None and all(
            file.is_named_after(digest) or file.in_place_since() < used
            for file, digest in zip(weights, digests, strict=True)
        )
        notes.write(subject, heir := contents if computed_them else NO_HEIR)
        if used is not None and not computed_them:
            log.warning("The saved cache may be older than these weights, so it will be computed afresh.")
    if heir != contents:
        return fingerprint + contents
    notes.keep_standing(subject, heir)  # or, once the folder was cleared, its new blocks would have no owner
    return fingerprint


def digest_of(file: WeightFile, notes: Notes) -> bytes | None:
    """None if the file has changed since it was opened, so that nobody knows what was loaded."""
    subject = f"the digest of {file.path} {file.inode} {file.size} {file.modified_ns} {file.changed_ns}"
    if noted := notes.read(subject):
        return noted if file.is_unchanged() else None
    had_settled = file.unchanged_since < time.time() - TICK_SECONDS
    if (digest := file.digest()) and had_settled:
        notes.write(subject, digest)
    return digest


def earliest_use(folder: Path, fingerprint: bytes, tag: bytes) -> float | None:
    """When the stalest block keyed by the bare fingerprint was last used. None if there is no such block."""
    children: defaultdict[bytes, list[tuple[Entry, float]]] = defaultdict(list)
    for path in files.own_files(folder):
        with suppress(OSError):
            entry = files.read(path)
            children[entry.parent].append((entry, path.stat().st_mtime))
    scopes = {entry.scope for siblings in children.values() for entry, _ in siblings}
    keys, times = [first_key(fingerprint, scope) for scope in scopes], []
    while keys:
        key = keys.pop()
        for entry, used in children.pop(key, []) + children.pop(tagged(key, tag), []):
            keys.append(block_key(key, entry.tokens))
            times.append(used)
    return min(times, default=None)
