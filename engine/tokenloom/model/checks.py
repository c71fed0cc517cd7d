"""Holds a back end to the reference, on this machine and at a model's own widths.

`tokenloom doctor` prints these checks, and on CUDA the engine won't start unless they pass.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloom.errors import LoadError
from tokenloom.model.decoder import rotary_table
from tokenloom.model.draws import Draws
from tokenloom.model.runner import Runner
from tokenloom.params import SamplingParams
from tokenloom.plan import Chunk, Request
from tokenloom_kernels.examples import filled_pool, paged_batch
from tokenloom_kernels.operands import BLOCK_SIZE, Norm, SampleBatch
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.spec import ModelSpec

# The largest error allowed, as a share of the largest value.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.int8: 3e-2}
STEP = [(1, 1100), (3, 65), (70, 100), (1, 1)]  # (new tokens, length): long enough for the keys to be split
BLOCKS = 48


class Check(NamedTuple):
    name: str
    failure: str | None


class Trials:
    """Each runs one operation on a back end, from inputs that are the same for every back end."""

    def __init__(self, ops: ReferenceKernels, spec: ModelSpec, dtype: torch.dtype) -> None:
        self.ops, self.spec, self.dtype = ops, spec, dtype
        self.batch = paged_batch(STEP, BLOCKS, device=ops.device)
        self.rows = len(self.batch.slots)

    def noise(self, *shape: int, fp32: bool = False) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(self.dtype)
        return values.to(self.ops.device, torch.float32 if fp32 else self.ops.dtype)

    def norm(self, width: int, centred: bool) -> Norm:
        weight, bias = self.noise(2, width, fp32=True).unbind()
        return Norm(weight, bias.clone() if centred else None, self.spec.norm_eps, centred)

    def embed(self) -> list[Tensor]:
        table = self.ops.pack(self.noise(100, self.spec.hidden_size))
        stream = self.ops.embed(table, self.batch.positions % 100)
        return [stream, self.ops.take_rows(stream, self.batch.output_rows)]

    def linear(self) -> list[Tensor]:
        width = self.spec.hidden_size
        matrix = self.ops.pack(self.noise(200, width), self.noise(200) if self.spec.qkv_bias else None)
        x = self.noise(300, width)
        return [self.ops.linear(x[:rows], matrix)[:1] for rows in (1, 40, 300)] + [self.ops.linear(x, matrix)]

    def int8_linear(self) -> list[Tensor]:
        matrix = self.ops.pack_int8(self.noise(200, self.spec.hidden_size), self.noise(200))
        x, rows = self.noise(300, self.spec.hidden_size), self.ops.embed(matrix, self.batch.positions % 200)
        return [
            *(self.ops.linear(x[:rows], matrix)[:1] for rows in (1, 40, 300)),
            self.ops.linear(x, matrix),
            rows,
        ]

    def add_norm(self) -> list[Tensor]:
        width = self.spec.hidden_size
        stream, norm = self.noise(self.rows, width, fp32=True), self.norm(width, self.spec.layer_norm)
        return [self.ops.add_norm(stream, self.noise(self.rows + 1, width)[:-1], norm), stream]

    def activate(self) -> list[Tensor]:
        x = 4 * self.noise(5, self.spec.mlp_size * (1 + self.spec.gated))
        return [self.ops.activate(x, self.spec.activation, self.spec.gated)]

    def rotate_and_store(self) -> list[Tensor]:
        spec, batch = self.spec, self.batch
        (kv,) = filled_pool(self.ops, spec.kv_shape._replace(layers=1), batch, BLOCKS).layers
        rotary = rotary_table(spec.rotary, STEP[0][1]).to(self.ops.device) if spec.rotary else None
        norm = self.norm(spec.head_size, False)
        norms = (norm, replace(norm, weight=norm.weight.flip(0))) if spec.head_norms else None
        qkv = self.noise(self.rows, (spec.heads + 2 * spec.kv_heads) * spec.head_size)
        queries = self.ops.rotate_and_store(qkv, kv, batch, rotary, norms)
        return [queries, kv.keys.nan_to_num(), kv.values.nan_to_num()]

    def attention(self) -> list[Tensor]:
        spec, window = self.spec, self.spec.windows[-1]
        (kv,) = filled_pool(self.ops, spec.kv_shape._replace(layers=1), self.batch, BLOCKS).layers
        q = 2 * self.noise(self.rows, spec.heads * spec.head_size)
        alone = replace(paged_batch(STEP[:1], BLOCKS, device=self.ops.device), block_ids=self.batch.block_ids)
        one, every = (
            self.ops.attention(q[: len(batch.slots)], kv, batch, spec.head_size**-0.5, True, window)
            for batch in (alone, self.batch)
        )
        return [one, every[:1], every]

    def sample(self) -> list[Tensor]:
        draws = Draws(
            temperatures=[0, 0, 1, 0.7, 1.5, 1],
            top_ks=[0, 0, 0, 5, 0, 40],
            top_ps=[1, 1, 1, 1, 0.5, 0.8],
            min_ps=[0, 0, 0, 0, 0, 0.05],
            noise_keys=[bytes([row] * 8) for row in range(6)],
        )
        draws.add_known(7, None)
        draws.masks = {
            row: random.Random(row).randbytes(4 * math.ceil(self.spec.vocab_size / 32)) for row in (1, 4)
        }
        settings: dict[str, Any] = {
            name: torch.tensor(array, device=self.ops.device) for name, array in draws.arrays().items()
        }
        return [self.ops.sample(4 * self.noise(len(draws), self.spec.vocab_size), SampleBatch(**settings))]

    def score(self) -> list[Tensor]:
        return list(self.ops.score(4 * self.noise(4, self.spec.vocab_size), self.batch.output_rows, 3))


OPERATIONS = ("embed", "linear", "add_norm", "activate", "rotate_and_store", "attention", "sample", "score")
SAME_ROW = {
    "linear": 3,
    "int8_linear": 3,
    "attention": 2,
}  # so many of its first results are one row, in different company


def difference(found: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    if not expected.is_floating_point():
        return None if torch.equal(found, expected) else "it chose other tokens"
    error = float((found.float() - expected.float()).abs().max() / expected.abs().max())
    return None if error <= TOLERANCE[dtype] else f"its error is {error:.2g} of the largest value"


def attempt(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or a driver may fail in any way
        return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def check_kernels(kernels: ReferenceKernels, spec: ModelSpec, int8: bool = True) -> Iterator[Check]:
    ours = Trials(kernels, spec, kernels.dtype)
    reference = Trials(ReferenceKernels(kernels.device, torch.float32), spec, kernels.dtype)
    for name in OPERATIONS + ("int8_linear",) * int8:

        def compare(name: str = name) -> str | None:
            found, expected = getattr(ours, name)(), getattr(reference, name)()
            if kernels.exact and not all(row.equal(found[0]) for row in found[1 : SAME_ROW.get(name, 0)]):
                return "a row's bits depend on its batch"
            coarsest = torch.int8 if name == "int8_linear" else kernels.dtype
            failures = (difference(*pair, coarsest) for pair in zip(found, expected, strict=True))
            return next(filter(None, failures), None)

        yield Check(name, attempt(compare))


def check_recordings(runner: Runner) -> Check:
    """Records the steps, which see only padding then, and replays each on real tokens."""

    def compare() -> str | None:
        runner.record()
        for index, shape in enumerate(runner.recordings):
            length = min(shape.queries, BLOCK_SIZE)
            tokens = [(7 * index + at) % runner.decoder.spec.vocab_size for at in range(length)]
            request = Request(prompt=tokens, params=SamplingParams(), max_tokens=1)
            replayed, direct = runner.both_ways([Chunk(request, tokens, 0, length, [0], outputs=1)], shape)
            if not math.isfinite(direct.abs().max()):
                continue  # the model overflows its dtype, which its requests are told
            if failure := difference(replayed, direct, runner.kernels.dtype):
                return f"at {shape.tokens} tokens, {failure}"
        return None

    return Check("recorded steps", attempt(compare))


def require_kernels(kernels: ReferenceKernels, spec: ModelSpec, int8: bool) -> None:
    for name, failure in check_kernels(kernels, spec, int8):
        if failure:
            raise LoadError(
                f"The {name} kernel fails its check on this GPU ({failure}). "
                "--kernels reference works around it, slowly, and `tokenloom doctor` checks the rest."
            )


def require_recordings(runner: Runner) -> None:
    if failure := check_recordings(runner).failure:
        raise LoadError(f"CUDA graphs fail on this GPU ({failure}). --no-cuda-graphs works around it.")
