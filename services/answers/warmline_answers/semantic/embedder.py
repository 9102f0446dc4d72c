"""Turns a question into a vector, with a sentence-embedding model on ONNX Runtime."""

import hashlib
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from numpy.typing import NDArray
from tokenizers import Tokenizer

from warmline_answers.semantic.wording import read

Vector = NDArray[np.float32]

# Sentence models are trained on short texts. Cutting a longer one would hide the end from the comparison.
_MAX_TOKENS = 256
_MAX_CHARACTERS = 2000


class Embedder:
    """Every method blocks, so call them off the event loop."""

    def __init__(self, model: str) -> None:
        """`model` is a folder or a Hugging Face name, with `tokenizer.json` and `onnx/model.onnx`."""
        weights, vocabulary = _fetch(model, "onnx/model.onnx"), _fetch(model, "tokenizer.json")
        tokenizer = Tokenizer.from_file(str(vocabulary))
        tokenizer.padding = tokenizer.truncation = None
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self.version = f"{_digest(weights)}-{_digest(vocabulary)}"
        self.dimensions = len(self._pool(self._tokenizer.encode("").ids))

    def embed(self, question: str) -> Vector | None:
        """A unit vector, or None for a question that cannot be judged: too long, or not English."""
        if len(question) > _MAX_CHARACTERS or not read(question).is_english:
            return None
        ids = self._tokenizer.encode(question).ids
        return self._pool(ids) if len(ids) <= _MAX_TOKENS else None

    def _pool(self, token_ids: list[int]) -> Vector:
        ids = np.array([token_ids], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        states = self._session.run(
            None, {wanted.name: inputs[wanted.name] for wanted in self._session.get_inputs()}
        )
        mean = states[0][0].mean(axis=0)
        return np.asarray(mean / np.linalg.norm(mean), dtype=np.float32)


def _fetch(model: str, name: str) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder / name
    cached = try_to_load_from_cache(model, name)  # Or every start would call the hub, and wait for it.
    return Path(cached if isinstance(cached, str) else hf_hub_download(model, name))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
