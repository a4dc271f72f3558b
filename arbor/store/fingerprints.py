"""Telling one folder's model, or adapter, from another's."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_BLOCK_BYTES, _THREADS = 2**24, 8
_MEANING_OF_WEIGHTS = ("config.json", "tokenizer.json", "tokenizer.model")
_OTHER_SETTINGS = ("adapter_config.json", "tokenizer_config.json", "vocab.*", "merges.txt", "*.jinja")


def fingerprint(folder: Path, in_full: bool = True) -> str:
    """Digests of a folder's weights and settings, joined by "-". Only `in_full` reads all of the weights.

    `in_full` just appends a digest, so the short form is a prefix of the full one, like a short git hash.
    """
    weights = sorted(folder.glob("*.safetensors"))
    parts = [_of_spots(weights), _of_small_files(folder, _MEANING_OF_WEIGHTS)]
    if in_full:
        parts.append(_of_small_files(folder, _OTHER_SETTINGS) + _of_all_bytes(weights))
    return "-".join(parts)


def _of_spots(files: list[Path]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for file in files:
        for piece in range(64):
            digest.update(_read(file, file.stat().st_size * piece // 64, 4096))
    return digest.hexdigest()


def _of_small_files(folder: Path, patterns: tuple[str, ...]) -> str:
    files = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
    return hashlib.blake2b(b"".join(file.read_bytes() for file in files), digest_size=8).hexdigest()


def _of_all_bytes(files: list[Path]) -> str:
    """Blocks are hashed side by side, with SHA-256 because processors have instructions for it."""
    blocks = [(file, start) for file in files for start in range(0, file.stat().st_size, _BLOCK_BYTES)]
    with ThreadPoolExecutor(_THREADS) as threads:
        return hashlib.sha256(b"".join(threads.map(_of_block, blocks))).hexdigest()[:32]


def _of_block(block: tuple[Path, int]) -> bytes:
    file, start = block
    return hashlib.sha256(_read(file, start, _BLOCK_BYTES)).digest()


def _read(file: Path, start: int, size: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(size)
