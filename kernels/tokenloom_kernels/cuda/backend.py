"""The operations on the current NVIDIA GPU: cuBLAS for most matrix products, Triton for the rest."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom_kernels.block_formats import BlockFormat
from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.cuda import block_layout, block_weights, experts, matmul, rowwise, sampling, scoring
from tokenloom_kernels.cuda.attention import paged_attention
from tokenloom_kernels.cuda.attention_plan import plan_launches
from tokenloom_kernels.cuda.chip import chip_of
from tokenloom_kernels.cuda.delta import gated_delta
from tokenloom_kernels.cuda.graphs import Capture, bucket_shapes
from tokenloom_kernels.cuda.kv_store import rotate_and_store
from tokenloom_kernels.cuda.loops import INTERPRETED
from tokenloom_kernels.cuda.matrices import LAYOUTS
from tokenloom_kernels.cuda.routing import combine, route
from tokenloom_kernels.formats import FLOAT, WeightFormat
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import (
    Activation,
    DeltaRule,
    DeviceError,
    KVLayer,
    Matrix,
    Norm,
    PagedBatch,
    Routes,
    Routing,
    SampleBatch,
    Scores,
    Stack,
    StateLayer,
    StepShape,
)

ORDER_OF_SUMS = 2  # like ARITHMETIC_REVISION, for changes to this back end alone


class CudaKernels(Kernels):
    plain_formats = True

    def __init__(
        self, device: torch.device, dtype: torch.dtype, exact: bool = False, capture: Capture | None = None
    ) -> None:
        if device.type == "cpu" and not INTERPRETED:
            raise DeviceError(
                "The Triton kernels run on a CPU only in Triton's interpreter. "
                "Choose a CUDA device, or set TRITON_INTERPRET=1."
            )
        if INTERPRETED and dtype == torch.bfloat16:
            raise DeviceError(
                "Triton's interpreter gets bf16 arithmetic wrong. Choose fp32 or fp16, "
                "or unset TRITON_INTERPRET."
            )
        super().__init__(device, dtype)
        self.chip, self.exact, self._capture = chip_of(device), exact, capture
        self.self_test = device.type == "cuda"  # chips, drivers and compilers vary more than any test covers
        self.processors = self.chip.processors
        if not INTERPRETED:  # which would take minutes over so many
            self.checked_outputs = matmul.UNCUT_OUTPUTS
        self._results: dict[int, Tensor] = {}  # by width: where every graph leaves its logits

    def describe(self) -> str:
        parts = ["Triton, exact" if self.exact else "Triton and cuBLAS"]
        parts += ["CUDA graphs" if self._capture else "no CUDA graphs", *["interpreted"] * INTERPRETED]
        return ", ".join(parts)

    @property
    def arithmetic(self) -> str:
        return f"{super().arithmetic} {ORDER_OF_SUMS}"

    def close(self) -> None:
        self._results.clear()

    def pack(self, weight: Tensor, bias: Tensor | None = None, format: WeightFormat = FLOAT) -> Matrix:
        return LAYOUTS[format].pack(weight, bias, self.dtype, self.device)

    def pack_blocks(self, blocks: Blocks, bias: Tensor | None = None) -> Matrix:
        data = block_layout.pack_blocks(blocks, self.chip, self.device)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return Matrix(blocks.format, data, bias, *blocks.shape)

    def unpack(self, matrix: Matrix) -> Tensor:
        if isinstance(matrix.format, BlockFormat):
            return block_weights.unpack(matrix, self.chip, torch.float32)
        return LAYOUTS[matrix.format].unpack(matrix)

    def unpack_rows(self, matrix: Matrix, start: int, stop: int) -> Tensor:
        if isinstance(matrix.format, BlockFormat):
            return self.embed(matrix, torch.arange(start, stop, dtype=torch.int32, device=self.device))
        return super().unpack_rows(matrix, start, stop)

    def recorded_shapes(self, largest: StepShape) -> list[StepShape]:
        return bucket_shapes(largest) if self._capture else []

    def record(self, step: Callable[[PagedBatch], Tensor], batch: PagedBatch) -> Callable[[], Tensor]:
        assert self._capture
        example = step(batch)  # which also compiles what this shape launches
        rows, width = example.shape
        if len(self._results.get(width, ())) < rows:
            self._results[width] = example.new_empty(rows, example.stride(0))[:, :width]
        result = self._results[width][:rows]
        replay = self._capture(lambda: result.copy_(step(batch)))

        def run() -> Tensor:
            replay()
            return result

        return run

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        if isinstance(table.format, BlockFormat):
            return block_weights.unpack(table, self.chip, torch.float32, ids)
        return rowwise.gather_rows(table.data[:, : table.inputs], ids, torch.float32, table.scales)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return rowwise.gather_rows(x, rows, x.dtype)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self._by_cublas(matrix):
            out = torch.nn.functional.linear(x, matrix.data, matrix.bias)
        elif isinstance(matrix.format, BlockFormat) and len(x) > matmul.FEW_ROWS and not self.exact:
            # The Triton product would unpack each weight again for every tile of rows.
            weights = block_weights.unpack(matrix, self.chip, self.dtype)
            out = torch.nn.functional.linear(x, weights, matrix.bias)
        else:
            out = matmul.linear(x, matrix, self.chip, self.dtype)
        return out[:, : matrix.outputs]

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], dim=1)

    def logits(self, x: Tensor, head: Matrix) -> Tensor:
        if self.dtype == torch.float32:
            return self.linear(x, head)
        # PyTorch has no `out_dtype` on a CPU, which is where the interpreter runs.
        if self._by_cublas(head) and head.bias is None and not INTERPRETED:
            out = torch.mm(x, head.data.T, out_dtype=torch.float32)
        else:
            out = matmul.linear(x, head, self.chip, torch.float32)
        return out[:, : head.outputs]

    def _by_cublas(self, matrix: Matrix) -> bool:
        return matrix.format in LAYOUTS and LAYOUTS[matrix.format].cublas and not self.exact

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return rowwise.add_norm(residual, update, norm, self.dtype)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return rowwise.activate(x, activation, gated)

    def rotate_and_store(
        self,
        qkv: Tensor,
        kv: KVLayer,
        batch: PagedBatch,
        rotary: Tensor | None,
        head_norms: tuple[Norm, Norm] | None,
        normed_values: bool = False,
    ) -> Tensor:
        return rotate_and_store(qkv, kv, batch, rotary, head_norms, normed_values)

    def attention(
        self,
        q: Tensor,
        kv: KVLayer,
        batch: PagedBatch,
        scale: float,
        causal: bool,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        launches = plan_launches(q, kv, batch, self.chip, self.exact)
        return paged_attention(q, kv, batch, scale, causal, window, sinks, launches)

    def route(self, scores: Tensor, routing: Routing, real: Tensor) -> Routes:
        return route(scores, routing, real)

    def routed_linear(self, x: Tensor, stack: Stack, routes: Routes, by_token: bool) -> Tensor:
        return experts.routed_linear(x, stack, routes, by_token, self.chip)[:, : stack.outputs]

    def combine(self, x: Tensor, routes: Routes) -> Tensor:
        return combine(x, routes)

    def add_scale(self, residual: Tensor, update: Tensor | None, gain: float) -> Tensor:
        return rowwise.add_scale(residual, update, gain, self.dtype)

    def cap(self, logits: Tensor, limit: float) -> Tensor:
        return rowwise.cap(logits, limit)

    def gated_delta(
        self, qkv: Tensor, gates: Tensor, rates: Tensor, rule: DeltaRule, state: StateLayer, batch: PagedBatch
    ) -> Tensor:
        return gated_delta(qkv, gates, rates, rule, state, batch)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return rowwise.gate(x, gates)

    def sample(self, logits: Tensor, batch: SampleBatch) -> Tensor:
        return sampling.sample(logits, batch)

    def score(self, logits: Tensor, tokens: Tensor, count: int) -> Scores:
        return scoring.score(logits, tokens, count)
