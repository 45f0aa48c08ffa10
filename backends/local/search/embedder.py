"""Sentence and token vectors from one pass of an ONNX model."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer, Truncation

from afterword._system.threads import BackgroundCall
from afterword.backends.local.search.index import Floats, byte_scale

_TRUNCATION = Truncation(256)
_BATCH_TOKENS = 256
_MOST_CORES = 4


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

    def token_matches(self, signs: Sequence[bytes]) -> Floats:
        """For each passage's `packed_signs` and each of these tokens, the similarity of the passage's closest token."""
        dimensions = self.tokens.shape[1]
        width = (dimensions + 7) // 8
        blobs = [blob or bytes(width) for blob in signs]
        bits = np.unpackbits(np.frombuffer(b"".join(blobs), np.uint8)).reshape(-1, 8 * width)[:, :dimensions]
        tokens = np.rint(self.tokens * (127 / np.abs(self.tokens).max(axis=1, keepdims=True)))
        agreement = _multiplier().run(None, {"a": bits, "b": tokens.T.astype(np.int8, order="C")})[0]
        best = np.maximum.reduceat(agreement, [0, *accumulate(len(blob) // width for blob in blobs[:-1])])
        return np.asarray((2 * best - tokens.sum(axis=1)) / np.abs(tokens).sum(axis=1), np.float32)


class Embedder:
    def __init__(self, weights: Path, tokenizer: Path) -> None:
        onnxruntime.disable_telemetry_events()  # for Windows, which ignores the variable that the loader sets
        self._session = _session(weights)
        self._inputs = {spec.name for spec in self._session.get_inputs()}
        self._tokenizer = Tokenizer.from_file(tokenizer).compile()

    def embed(self, texts: Sequence[str], *, is_awaited: bool = False) -> list[Embedding]:
        """It takes one core, and leaves the others to the agent, unless a caller is waiting for the result."""
        encoded = [self._tokenizer.encode(text, padding=None, truncation=_TRUNCATION).ids for text in texts]
        embeddings, batches = dict[int, Embedding](), []
        # Batching texts of similar length keeps the padding small.
        waiting = sorted(range(len(texts)), key=lambda index: -len(encoded[index]))
        while waiting:
            size = max(_BATCH_TOKENS // len(encoded[waiting[0]]), 1)
            batches.append(waiting[:size])
            del waiting[:size]
        unclaimed = iter(batches)

        def work() -> None:
            for batch in unclaimed:
                embeddings.update(zip(batch, self._run([encoded[index] for index in batch]), strict=True))

        cores = min(os.cpu_count() or 1, _MOST_CORES, len(batches)) if is_awaited else 1
        helpers = [BackgroundCall(work) for _ in range(cores - 1)]
        work()
        for helper in helpers:
            helper.result(None)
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
            total = state[: len(sequence)].sum(axis=0)
            # Leave out the special tokens at the start and the end.
            words = state[1 : len(sequence) - 1] if len(sequence) > 2 else state[:1]
            embeddings.append(Embedding(total / math.sqrt(total @ total), words))
        return embeddings


@cache
def _multiplier() -> onnxruntime.InferenceSession:
    """A model of one operator, which multiplies matrices of bytes. numpy is much slower, as it needs floats."""

    def field(number: int, *parts: bytes) -> bytes:  # as onnx.proto numbers them
        return bytes([number << 3 | 2, sum(map(len, parts))]) + b"".join(parts)

    def tensor(number: int, name: bytes, element_type: int) -> bytes:
        return field(number, field(1, name), field(2, field(1, bytes([8, element_type]))))

    uint8, int8, int32 = 2, 3, 6
    node = field(1, field(1, b"a"), field(1, b"b"), field(2, b"y"), field(4, b"MatMulInteger"))
    graph = field(7, node, field(2, b"g"), tensor(11, b"a", uint8), tensor(11, b"b", int8), tensor(12, b"y", int32))
    ir_version, opset = bytes([8, 7]), field(8, bytes([16, 13]))
    return _session(ir_version + opset + graph)


def _session(model: Path | bytes) -> onnxruntime.InferenceSession:
    """On one thread. More make a short query little faster, take more CPU, and slow it down on a busy machine."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
