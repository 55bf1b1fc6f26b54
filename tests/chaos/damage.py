"""Harm a file. Each function returns whether it did: the file may be gone, or its folder read-only."""

import contextlib
import os


def flip(path, random, _=None):
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        at = random.randrange(max(random.choice([size, size, size, min(size, 400)]), 1))  # Headers are dense.
        if byte := os.pread(file.fileno(), 1, at):
            return bool(os.pwrite(file.fileno(), bytes([byte[0] ^ 1 << random.randrange(8)]), at))
    return False


def cut(path, random, _=None):
    with contextlib.suppress(OSError):
        if size := os.path.getsize(path):
            os.truncate(path, random.choice([0, random.randrange(size), random.randrange(size) // 4096 * 4096]))
            return True
    return False


def swap(path, _, other):
    """Put a sound record under another's name."""
    with contextlib.suppress(OSError), open(other, "rb") as source, open(path, "r+b") as target:
        return other != path and bool(target.write(source.read()))
    return False


def delete(path, *_):
    with contextlib.suppress(OSError):
        os.unlink(path)
        return True
    return False


def scribble(path, random, _=None):
    """Fill one block with noise."""
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        if blocks := os.fstat(file.fileno()).st_size // 4096:
            return bool(os.pwrite(file.fileno(), random.randbytes(4096), 4096 * random.randrange(blocks)))
    return False


TO_RECORDS = {"flipped file": flip, "cut file": cut, "swapped file": swap, "deleted file": delete}
