"""Holds a back end to the reference, on this machine and at a model's own widths.

`tokenloom doctor` prints these checks, and on CUDA the engine won't start unless they pass.
"""

import math
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenloom.errors import LoadError
from tokenloom.model.runner import Runner
from tokenloom.model.staging import sampling_arrays
from tokenloom.model.weight_reader import rotary_table
from tokenloom.plan import Chunk, RowSampling, known_row
from tokenloom_kernels.examples import filled_pool, paged_batch
from tokenloom_kernels.formats import FLOAT, FORMATS, INT8, WeightFormat
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import BLOCK_SIZE, Norm, SampleBatch
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.spec import LayerSpec, ModelSpec

# The largest error allowed, as a share of the largest value.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
FORMAT_TOLERANCE = {INT8: 3e-2}  # for the formats that each back end rounds in its own way
STEP = [(1, 1100), (3, 65), (70, 100), (1, 1)]  # (new tokens, length): long enough for the keys to be split
BLOCKS = 48


class Check(NamedTuple):
    name: str
    failure: str | None


class ExampleCalls:
    """Each method calls one operation at a layer's widths, on inputs that are the same for every back end."""

    def __init__(self, ops: Kernels, spec: ModelSpec, layer: LayerSpec, dtype: torch.dtype) -> None:
        self.ops, self.spec, self.mixer, self.mlp, self.dtype = ops, spec, layer.mixer, layer.mlp, dtype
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

    def linear(self, format: WeightFormat) -> list[Tensor]:
        width = self.spec.hidden_size
        biased = any(module.bias and module.inputs for module in self.spec.modules().values())
        matrix = self.ops.pack(self.noise(200, width), self.noise(200) if biased else None, format)
        x = self.noise(300, width)
        first_rows = [self.ops.linear(x[:rows], matrix)[:1] for rows in (1, 40, 300)]
        return [*first_rows, self.ops.linear(x, matrix), self.ops.embed(matrix, self.batch.positions % 200)]

    def add_norm(self) -> list[Tensor]:
        width = self.spec.hidden_size
        stream, norm = self.noise(self.rows, width, fp32=True), self.norm(width, self.spec.layer_norm)
        return [self.ops.add_norm(stream, self.noise(self.rows + 1, width)[:-1], norm), stream]

    def activate(self) -> list[Tensor]:
        x = 4 * self.noise(5, self.mlp.size * (1 + self.mlp.gated))
        return [self.ops.activate(x, self.mlp.activation, self.mlp.gated)]

    def rotate_and_store(self) -> list[Tensor]:
        spec, batch = self.mixer, self.batch
        kv = filled_pool(self.ops, [spec.kv_shape], batch, BLOCKS).layers[0]
        rotary = rotary_table(spec.rotary, STEP[0][1]).to(self.ops.device) if spec.rotary else None
        norm = self.norm(spec.head_size, False)
        norms = (norm, replace(norm, weight=norm.weight.flip(0))) if spec.head_norms else None
        qkv = self.noise(self.rows, (spec.heads + 2 * spec.kv_heads) * spec.head_size)
        queries = self.ops.rotate_and_store(qkv, kv, batch, rotary, norms)
        return [queries, kv.keys.nan_to_num(), kv.values.nan_to_num()]

    def attention(self) -> list[Tensor]:
        spec = self.mixer
        kv = filled_pool(self.ops, [spec.kv_shape], self.batch, BLOCKS).layers[0]
        q = 2 * self.noise(self.rows, spec.heads * spec.head_size)
        alone = replace(paged_batch(STEP[:1], BLOCKS, device=self.ops.device), block_ids=self.batch.block_ids)
        one, every = (
            self.ops.attention(q[: len(batch.slots)], kv, batch, spec.head_size**-0.5, True, spec.window)
            for batch in (alone, self.batch)
        )
        return [one, every[:1], every]

    def sample(self) -> list[Tensor]:
        vocabulary = self.spec.vocab_size
        masks = [random.Random(seed).randbytes(4 * math.ceil(vocabulary / 32)) for seed in (1, 4)]
        rows = [
            RowSampling(),
            RowSampling(mask=masks[0]),
            RowSampling(temperature=1),
            RowSampling(temperature=0.7, top_k=5),
            RowSampling(temperature=1.5, top_p=0.5, mask=masks[1]),
            RowSampling(temperature=1, top_k=40, top_p=0.8, min_p=0.05),
            known_row(7, None),
        ]
        rows = [row._replace(noise_key=bytes([index] * 8)) for index, row in enumerate(rows)]
        settings: dict[str, Any] = {
            name: torch.tensor(array, device=self.ops.device) for name, array in sampling_arrays(rows).items()
        }
        return [self.ops.sample(4 * self.noise(len(rows), vocabulary), SampleBatch(**settings))]

    def score(self) -> list[Tensor]:
        return list(self.ops.score(4 * self.noise(4, self.spec.vocab_size), self.batch.output_rows, 3))


class Case(NamedTuple):
    name: str
    call: Callable[[ExampleCalls], list[Tensor]]
    by_layer: bool = False  # it is tried for each kind of layer that the model has
    same_rows: int = 0  # so many of its first results are one row, computed in different batches
    tolerance: float | None = None  # if it isn't that of the dtype


def cases_for(formats: Collection[WeightFormat]) -> Iterator[Case]:
    yield Case("embed", ExampleCalls.embed)
    for format in filter(formats.__contains__, FORMATS):
        name = "linear" if format is FLOAT else f"{format.name}_linear"
        call = partial(ExampleCalls.linear, format=format)
        yield Case(name, call, same_rows=3, tolerance=FORMAT_TOLERANCE.get(format))
    yield Case("add_norm", ExampleCalls.add_norm)
    yield Case("activate", ExampleCalls.activate, by_layer=True)
    yield Case("rotate_and_store", ExampleCalls.rotate_and_store, by_layer=True)
    yield Case("attention", ExampleCalls.attention, by_layer=True, same_rows=2)
    yield Case("sample", ExampleCalls.sample)
    yield Case("score", ExampleCalls.score)


def difference(found: Tensor, expected: Tensor, tolerance: float) -> str | None:
    if not expected.is_floating_point():
        return None if torch.equal(found, expected) else "it chose other tokens"
    error = float((found.float() - expected.float()).abs().max() / expected.abs().max())
    return None if error <= tolerance else f"its error is {error:.2g} of the largest value"


def attempt(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or a driver may fail in any way
        return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def check_kernels(
    kernels: Kernels, spec: ModelSpec, formats: Collection[WeightFormat] = FORMATS
) -> Iterator[Check]:
    layers = list(dict.fromkeys(spec.layers))
    for case in cases_for(formats):
        tried = layers if case.by_layer else layers[:1]
        failures = (attempt(partial(compare, case, kernels, spec, layer)) for layer in tried)
        yield Check(case.name, next(filter(None, failures), None))


def compare(case: Case, kernels: Kernels, spec: ModelSpec, layer: LayerSpec) -> str | None:
    """How the back end's results differ from the reference's, if they do by more than rounding."""
    reference = ReferenceKernels(kernels.device, torch.float32)
    found, expected = (
        case.call(ExampleCalls(ops, spec, layer, kernels.dtype)) for ops in (kernels, reference)
    )
    if kernels.exact and not all(row.equal(found[0]) for row in found[1 : case.same_rows]):
        return "a row's bits depend on its batch"
    tolerance = case.tolerance or TOLERANCE[kernels.dtype]
    failures = (difference(*pair, tolerance) for pair in zip(found, expected, strict=True))
    return next(filter(None, failures), None)


def check_recordings(runner: Runner) -> Check:
    """Records the steps, which see only padding then, and replays each on real tokens."""

    def replay_each() -> str | None:
        runner.record()
        for index, shape in enumerate(runner.recordings):
            length = min(shape.queries, BLOCK_SIZE)
            tokens = tuple((7 * index + at) % runner.decoder.spec.vocab_size for at in range(length))
            chunk = Chunk(tokens, start=0, blocks=(0,), outputs=1)
            replayed, direct = runner.replayed_and_direct([chunk], shape)
            if not math.isfinite(direct.abs().max()):
                continue  # the model overflows its dtype, which its requests are told
            if failure := difference(replayed, direct, TOLERANCE[runner.kernels.dtype]):
                return f"at {shape.tokens} tokens, {failure}"
        return None

    return Check("recorded steps", attempt(replay_each))


def require_kernels(kernels: Kernels, spec: ModelSpec, formats: Collection[WeightFormat]) -> None:
    for name, failure in check_kernels(kernels, spec, formats):
        if failure:
            raise LoadError(
                f"The {name} kernel fails its check on this GPU ({failure}). "
                "--kernels reference works around it, slowly, and `tokenloom doctor` checks the rest."
            )


def require_recordings(runner: Runner) -> None:
    if failure := check_recordings(runner).failure:
        raise LoadError(f"CUDA graphs fail on this GPU ({failure}). --no-cuda-graphs works around it.")
