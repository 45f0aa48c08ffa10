"""Sentence and token vectors from one pass of an ONNX model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer, Truncation

from afterword.backends.local.search.index import Floats, byte_scale

_MAX_TOKENS = 256
_BATCH_TOKENS = 256


@dataclass(frozen=True)
class Embedding:
    """A unit vector for the text, and a vector for each of its tokens."""

    vector: Floats
    tokens: Floats

    def packed_vector(self) -> bytes:
        scaled: Floats = np.rint(self.vector * byte_scale(len(self.vector)))
        return scaled.clip(-127, 127).astype(np.int8).tobytes()

    def packed_signs(self) -> bytes:
        """The token vectors, with only the sign of each dimension.

        This takes 1/32 of the space, and is precise enough for matching tokens.
        """
        return np.packbits(self.tokens > 0, axis=1).tobytes()


class Embedder:
    def __init__(self, weights: Path, tokenizer: Path) -> None:
        onnxruntime.disable_telemetry_events()  # for Windows, which ignores the variable that the loader sets
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # The model is so small that more threads spend much of their time waiting for each other.
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self._inputs = {spec.name for spec in self._session.get_inputs()}
        self._tokenizer = Tokenizer.from_file(tokenizer).compile()

    def embed(self, texts: Sequence[str]) -> list[Embedding]:
        encoded = [self._tokenizer.encode(text, padding=None, truncation=Truncation(_MAX_TOKENS)).ids for text in texts]
        embeddings: dict[int, Embedding] = {}
        # Batching texts of similar length keeps the padding small.
        waiting = sorted(range(len(texts)), key=lambda index: -len(encoded[index]))
        while waiting:
            size = max(_BATCH_TOKENS // len(encoded[waiting[0]]), 1)
            batch, waiting = waiting[:size], waiting[size:]
            embeddings |= zip(batch, self._run([encoded[index] for index in batch]), strict=True)
        return [embeddings[index] for index in range(len(texts))]

    def _run(self, batch: Sequence[list[int]]) -> list[Embedding]:
        ids = np.zeros((len(batch), len(batch[0])), np.int64)
        mask = np.zeros_like(ids)
        for row, sequence in enumerate(batch):
            ids[row, : len(sequence)], mask[row, : len(sequence)] = sequence, 1
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        states = self._session.run(None, {name: feed[name] for name in self._inputs})[0]
        embeddings = []
        for state, sequence in zip(states, batch, strict=True):
            mean = state[: len(sequence)].mean(axis=0)
            # Leave out the special tokens at the start and the end.
            words = state[1 : len(sequence) - 1] if len(sequence) > 2 else state[:1]
            embeddings.append(Embedding(mean / np.linalg.norm(mean), words))
        return embeddings
