"""A BERT cross-encoder on numpy, read straight from its safetensors file.

That is the one format that every such model is published in, and it spares users an install of torch.
"""

import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer, Truncation

from afterword.backends.local.search.index import Floats

_MAX_TOKENS = 256


class Reranker:
    def __init__(self, weights: Path, tokenizer: Path, config: Path) -> None:
        shape = json.loads(config.read_bytes())
        if shape.get("model_type") != "bert":
            raise ValueError("only BERT cross-encoders are supported")
        self._layers, self._heads = shape["num_hidden_layers"], shape["num_attention_heads"]
        self._weights: dict[str, Floats] = {
            name.removeprefix("bert."): tensor.astype(np.float32, copy=False)
            for name, tensor in load_file(weights).items()
        }
        self._tokenizer = Tokenizer.from_file(tokenizer).compile()

    def scores(self, query: str, passages: Sequence[str]) -> Floats:
        """One logit a passage. All pairs lie end to end in one matrix, so no time goes on padding."""
        pairs = [
            self._tokenizer.encode((query, text), padding=None, truncation=Truncation(_MAX_TOKENS)) for text in passages
        ]
        edges = np.cumsum([0, *map(len, pairs)])
        state = self._normalise(
            self._weights["embeddings.word_embeddings.weight"][np.concatenate([pair.ids for pair in pairs])]
            + self._weights["embeddings.token_type_embeddings.weight"][
                np.concatenate([pair.type_ids for pair in pairs])
            ]
            + self._weights["embeddings.position_embeddings.weight"][
                np.concatenate([np.arange(len(pair)) for pair in pairs])
            ],
            "embeddings",
        )
        for layer in range(self._layers):
            name = f"encoder.layer.{layer}"
            mixed = self._attend(state, f"{name}.attention.self", list(pairwise(edges)))
            if layer == self._layers - 1:  # Only each pair's first token is read from here on.
                state, mixed = state[edges[:-1]], mixed[edges[:-1]]
            state = self._normalise(
                state + self._linear(mixed, f"{name}.attention.output.dense"), f"{name}.attention.output"
            )
            hidden = _gelu(self._linear(state, f"{name}.intermediate.dense"))
            state = self._normalise(state + self._linear(hidden, f"{name}.output.dense"), f"{name}.output")
        return self._linear(np.tanh(self._linear(state, "pooler.dense")), "classifier")[:, 0]

    def _attend(self, state: Floats, name: str, spans: Sequence[tuple[int, int]]) -> Floats:
        queries, keys, values = (
            self._linear(state, f"{name}.{part}").reshape(len(state), self._heads, -1).transpose(1, 0, 2)
            for part in ("query", "key", "value")
        )
        queries *= queries.shape[2] ** -0.5
        mixed = np.empty_like(values)
        for start, stop in spans:
            attention = queries[:, start:stop] @ keys[:, start:stop].transpose(0, 2, 1)
            attention = np.exp(attention - attention.max(axis=2, keepdims=True))
            mixed[:, start:stop] = attention @ values[:, start:stop] / attention.sum(axis=2, keepdims=True)
        return mixed.transpose(1, 0, 2).reshape(state.shape)

    def _linear(self, state: Floats, name: str) -> Floats:
        result = state @ self._weights[f"{name}.weight"].T
        result += self._weights[f"{name}.bias"]
        return result

    def _normalise(self, state: Floats, name: str) -> Floats:
        state -= state.mean(axis=1, keepdims=True)
        state /= np.sqrt(np.square(state).mean(axis=1, keepdims=True) + 1e-12)
        return state * self._weights[f"{name}.LayerNorm.weight"] + self._weights[f"{name}.LayerNorm.bias"]


def _gelu(state: Floats) -> Floats:
    """The tanh form, in place and by blocks that fit the processor's cache."""
    for start in range(0, len(state), 32):
        block = state[start : start + 32]
        block *= 0.5 + 0.5 * np.tanh(block * (0.7978845608 + 0.0356774081 * block * block))
    return state
