"""A loaded sentence encoder: texts in, one vector each out. It always runs on the CPU kernels, in fp32."""

import os
from collections.abc import Iterator

import numpy as np
import tokenizers
import torch
from numpy.typing import NDArray

from tokenloom.devices.choice import open_kernels
from tokenloom.errors import LoadError, RequestError
from tokenloom.model.encoder import Encoder
from tokenloom.options import Options
from tokenloom.text.tokenizer import well_formed
from tokenloom_weights.bert import open_encoder
from tokenloom_weights.spec import CheckpointError

PASS_TOKENS = 512  # requests take turns, a pass at a time, so it is kept short
CHARACTERS_A_TOKEN = 100  # the longest word that WordPiece reads
POOLINGS = {
    "mean": lambda rows: rows.mean(axis=0),
    "max": lambda rows: rows.max(axis=0),
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
}


class Embedder:
    def __init__(self, model: str | os.PathLike[str], options: Options) -> None:
        try:
            self._model = open_encoder(model)
            self._kernels = open_kernels(options, torch.device("cpu"), torch.float32)
            self._encoder = Encoder(self._model, self._kernels)
            self._kernels.prepare()
        except CheckpointError as error:
            raise LoadError(f"--embedding-model: {error}") from error
        self.name, self.spec = self._model.name, self._model.spec
        self._tokenizer = tokenizers.Tokenizer.from_str(self._model.tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a text stays text

    def tokens(self, given: str | list[int], field: str) -> list[int]:
        limit = self.spec.max_context
        if not given:
            raise RequestError(f"{field} is empty. Give a text to embed.", field)
        if isinstance(given, str):
            text = well_formed(given[: CHARACTERS_A_TOKEN * limit])
            (encoding,) = self._tokenizer.encode_batch_fast(
                [text.lower() if self._model.lower_case else text]
            )
        tokens = encoding.ids if isinstance(given, str) else given
        if len(tokens) > limit or len(given) > CHARACTERS_A_TOKEN * limit:
            message = (
                f"This model's maximum context length is {limit} tokens, and {field} is longer. Split it."
            )
            raise RequestError(message, field, "context_length_exceeded")
        if not (tokens and 0 <= min(tokens) <= max(tokens) < self.spec.vocab_size):
            raise RequestError(f"{field} must come to token ids from 0 to {self.spec.vocab_size - 1}.", field)
        return tokens

    def embed(self, texts: list[list[int]]) -> list[NDArray[np.float32]]:
        vectors = [
            POOLINGS[self._model.pooling](rows.numpy().copy()) for rows in self._encoder.forward(texts)
        ]
        return [
            vector / max(np.linalg.norm(vector), 1e-12) if self._model.normalised else vector.copy()
            for vector in vectors
        ]

    def close(self) -> None:
        self._kernels.close()


def passes(texts: list[list[int]]) -> Iterator[list[list[int]]]:
    batch: list[list[int]] = []
    for text in texts:
        if batch and sum(map(len, batch)) + len(text) > PASS_TOKENS:
            yield batch
            batch = []
        batch.append(text)
    yield batch
