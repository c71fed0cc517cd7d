"""Calls of each operation at a model's own widths, on inputs that are the same for every back end.

A back end launches an operation in different ways, by the number of rows, the matrix and the keys. The calls
here reach each way that serving can, with loops long enough to go round a GPU's pipeline several times. So
they also make Triton compile, before the first request, every kernel that depends on the size of a step.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenloom.devices.example_inputs import ROWS, ExampleInputs, Results
from tokenloom.devices.rounding import PATCH
from tokenloom.model.staging import sampling_arrays
from tokenloom.model.weight_reader import rotary_table
from tokenloom.plan import RowSampling, known_row
from tokenloom_kernels.examples import filled_pool, paged_batch
from tokenloom_kernels.formats import WeightFormat
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import BLOCK_SIZE, KVLayer, KVShape, PagedBatch, SampleBatch
from tokenloom_weights.spec import AttentionSpec, DenseSpec, ExpertsSpec, LayerSpec, ModelSpec, Module

# Sequences as (new tokens, length). Their own blocks are shuffled, so that a wrong address shows.
STEP = [(1, 420), (3, 65), (70, 500), (1, 1)]
LONG = 4200  # keys: a lone query splits them into more pieces than are merged at once
PROMPT = 33  # new tokens: enough for attention's wide tiles, whatever the heads
HALF_STEP = 0.5 / 127  # of int8, as a share of a head's largest number
BLOCKS = math.ceil(LONG / BLOCK_SIZE)


class ExampleCalls(ExampleInputs):
    def __init__(
        self, ops: Kernels, tested: Kernels, spec: ModelSpec, layer: LayerSpec, int8_kv: bool = False
    ) -> None:
        super().__init__(ops, tested, spec, layer)
        self.mlp, self.int8_kv = layer.mlp, int8_kv
        self.matrices = layer.mixer.modules(spec.hidden_size) | layer.mlp.modules(spec.hidden_size)
        if size := spec.hint_size:
            self.matrices["hint_projection"] = Module((size,), spec.hidden_size)
        self.batch = paged_batch(STEP, BLOCKS, device=ops.device)
        self.rows = len(self.batch.slots)
        # As a recorded step is. What becomes of the padding's rows is no part of any operation's contract.
        self.padded = paged_batch(STEP, BLOCKS, device=ops.device, pad_tokens=5, pad_sequences=2)

    @property
    def mixer(self) -> AttentionSpec:
        assert isinstance(self.layer.mixer, AttentionSpec)
        return self.layer.mixer

    @property
    def memory(self) -> KVShape:
        return self.mixer.memory._replace(int8=self.int8_kv)

    def embed(self, format: WeightFormat) -> Iterator[Results]:
        for width in filter(None, (self.spec.hidden_size, self.spec.hint_size)):
            table = self.matrix(Module((100,), width), format)
            yield Results([self.ops.embed(table, self.batch.positions % 100)])

    def join(self) -> Iterator[Results]:
        *first, last = max((module.outputs for module in self.matrices.values()), key=len)
        left, right = self.noise(self.rows, sum(first) or last), self.noise(self.rows + 1, last)[1:]
        yield Results([self.ops.join(left, right)])

    def take_rows(self) -> Iterator[Results]:
        sources = (self.noise(self.rows, self.spec.hidden_size, fp32=fp32) for fp32 in (True, False))
        yield Results([self.ops.take_rows(x, self.batch.output_rows) for x in sources])
        if size := self.spec.hint_size:
            yield Results([self.ops.take_rows(self.noise(self.rows, size), self.batch.output_rows)])

    def linear(self, format: WeightFormat) -> Iterator[Results]:
        for name, module in self.matrices.items():
            is_plain = module.inputs and not module.experts and name != "router"
            for outputs in self.widths(module, format) if is_plain else ():
                matrix = self.matrix(module._replace(outputs=(outputs,)), format)
                x = self.rows_for(matrix)
                products = [self.ops.linear(x[:rows], matrix) for rows in ROWS]
                # So few numbers may all be small by chance, so they are judged among more.
                if outputs < PATCH:
                    products = [torch.cat([some, products[-1][len(some) :]]) for some in products]
                yield Results(products, same_first_row=True)

    def logits(self, format: WeightFormat) -> Iterator[Results]:
        head = self.matrix(self.spec.modules()["embed"], format)
        x = self.rows_for(head)
        yield Results([self.ops.logits(x[:rows], head) for rows in ROWS], same_first_row=True)

    def add_norm(self) -> Iterator[Results]:
        width = self.spec.hidden_size
        norm, update = self.norm(width, self.spec.layer_norm), self.noise(self.rows + 1, width)[:-1]
        # The first layer's update is the rows of the positions' table, which are fp32, or nothing.
        for added in (update, update.float() if self.spec.learned_positions else None):
            stream = self.noise(self.rows, width, fp32=True)
            yield Results([self.ops.add_norm(stream, added, norm), stream])
        if any(layer.mixer_end_norm for layer in self.spec.layers):  # these norms read an activation
            for size in filter(None, (width, self.spec.hint_size)):
                yield Results([self.ops.add_norm(self.noise(self.rows, size), None, self.norm(size, False))])

    def activate(self) -> Iterator[Results]:
        mlps = [part.expert if isinstance(part, ExpertsSpec) else part for part in self.mlp.parts]
        if size := self.spec.hint_size:
            mlps.append(DenseSpec(size=size, activation=mlps[0].activation, gated=True))
        for mlp in mlps:
            x = 4 * self.noise(5, mlp.size * (1 + mlp.gated))
            yield Results([self.ops.activate(x, mlp.activation, mlp.gated)])

    def rotate_and_store(self) -> Iterator[Results]:
        spec, batch = self.mixer, self.padded
        pool = self.ops.new_pool([self.memory], BLOCKS)
        pool.blocks.zero_()
        (kv,) = pool.layers
        assert isinstance(kv, KVLayer)
        positions = max(length for _, length in STEP)
        rotary = rotary_table(spec.rotary, positions).to(self.ops.device) if spec.rotary else None
        norm = self.norm(spec.head_size, False)
        norms = (norm, replace(norm, weight=norm.weight.flip(0))) if spec.head_norms else None
        qkv = self.noise(len(batch.slots), self.matrices[spec.projection].rows)
        own = kv if spec.borrows_from is None else kv.without_heads()
        queries = self.ops.rotate_and_store(qkv, own, batch, rotary, norms, spec.normed_values)
        keys, values, *scales = kv.parts
        yield Results([queries[: self.rows], *scales])
        yield Results([keys.float(), values.float()], least_rounding=HALF_STEP if kv.int8 else 0.0)

    def attention(self) -> Iterator[Results]:
        yield Results([self.attend(self.padded)[0][: self.rows]])
        # Alone, a long sequence is split finely. In a crowd that fills the device each split is long, and a
        # short sequence isn't split at all. The crowd shares the lone sequence's blocks, to save memory.
        alone = paged_batch([(1, LONG)], BLOCKS, device=self.ops.device)
        crowd = [(1, LONG)] * math.ceil(self.tested.processors / (2 * self.mixer.kv_heads))
        crowd += [STEP[0], (PROMPT, LONG)]
        together = paged_batch(crowd, BLOCKS * len(crowd), device=self.ops.device)
        together = replace(together, table_starts=0 * together.table_starts, block_ids=alone.block_ids)
        yield Results(self.attend(alone, together), same_first_row=True)

    def attend(self, *batches: PagedBatch) -> list[Tensor]:
        """The first batch fills the pool, and the last has the most tokens."""
        spec = self.mixer
        kv = filled_pool(self.ops, [self.memory], batches[0], BLOCKS).layers[0]
        assert isinstance(kv, KVLayer)
        for part in (kv.keys, kv.values):
            part.copy_(part.to(self.tested.dtype))
        q, scale = 2 * self.noise(len(batches[-1].slots), spec.heads * spec.head_size), spec.head_size**-0.5
        sinks = 6 + self.noise(spec.heads, fp32=True) if spec.sinks else None  # as heavy as many keys
        settings = (scale, True, spec.window, sinks)
        return [self.ops.attention(q[: len(batch.slots)], kv, batch, *settings) for batch in batches]

    def add_scale(self) -> Iterator[Results]:
        for width in filter(None, (self.spec.hidden_size, self.spec.hint_size)):
            update = self.noise(self.rows + 1, width)[:-1]
            for fp32, added in ((True, None), (True, update), (False, update)):
                stream = self.noise(self.rows, width, fp32=fp32)
                yield Results([self.ops.add_scale(stream, added, 0.7), stream])

    def cap(self) -> Iterator[Results]:
        limit = self.spec.logit_cap
        assert limit
        logits = limit * self.noise(3, self.spec.vocab_size + 1, fp32=True)  # a head's rows have gaps too
        yield Results([self.ops.cap(logits[:, :-1], limit)])

    def sample(self) -> Iterator[Results]:
        vocabulary = self.spec.vocab_size
        masks = [random.Random(seed).randbytes(4 * math.ceil(vocabulary / 32)) for seed in (1, 4)]
        rows = [
            RowSampling(),
            RowSampling(mask=masks[0]),
            RowSampling(temperature=1),
            RowSampling(temperature=0.7, top_k=5),
            RowSampling(temperature=1.5, top_p=0.5, mask=masks[1]),
            RowSampling(temperature=1, top_k=40, top_p=0.8, min_p=0.05),
            RowSampling(temperature=8, top_k=300),
            RowSampling(temperature=8, top_p=0.001),  # which turns down draw after draw
            known_row(7, None),
        ]
        rows = [row._replace(noise_key=bytes([index] * 8)) for index, row in enumerate(rows)]
        settings: dict[str, Any] = {
            name: torch.tensor(array, device=self.ops.device) for name, array in sampling_arrays(rows).items()
        }
        logits = 4 * self.noise(len(rows), vocabulary, fp32=True)
        yield Results([self.ops.sample(logits, SampleBatch(**settings))])

    def score(self) -> Iterator[Results]:
        logits = 4 * self.noise(len(STEP), self.spec.vocab_size, fp32=True)
        yield Results(list(self.ops.score(logits, self.batch.output_rows, 20)))
