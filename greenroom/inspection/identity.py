"""What must be the same on two machines for a request, or a KV block, to go from one to the other."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from greenroom import __version__
from greenroom.config import EngineConfig, flag
from greenroom.frontend.adapters import AdapterShelf
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.messages import ModelInfo

SHARED_SETTINGS = (
    "data_parallel_size", "quantization", "kv_cache_dtype", "block_size", "max_logprobs", "prefill_ranks",
    "enable_chunked_prefill", "batch_invariant",
)  # fmt: skip


def identify(config: EngineConfig, info: ModelInfo) -> dict[str, str]:
    folder, shelf = Path(info.folder), AdapterShelf(config, info)
    with ThreadPoolExecutor() as threads:
        weights = " ".join(threads.map(_digest_of_file, (Path(file.path) for file in info.weight_files)))
    return {
        "version": __version__,
        "config.json": _digest_of_file(folder / "config.json")[:32],
        "weights' digest": _digest(weights or f"seed {config.seed or 0}"),
        "tokenizer": _digest(str(sorted(Tokenizer(info.tokenizer_folder).backend.get_vocab().items()))),
        "set of adapters": _digest(str([(name, shelf.find(name)) for name in shelf.names()])),
        "--dtype": info.dtype,
        "pooling": str(info.pooling),
    } | {flag(name): str(getattr(config, name)) for name in SHARED_SETTINGS}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _digest_of_file(path: Path) -> str:
    """The hub's cache names a large file by this very digest, which saves reading it."""
    target = path.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
