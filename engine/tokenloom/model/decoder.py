"""The transformer: token ids in, logits out. Every family and every device runs this one function.

Each layer reads from the residual stream through a norm and adds something back, twice: attention
moves information between tokens, and the MLP works on each token alone.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenloom_kernels.operands import KVPool, Matrix, Norm, PagedBatch
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.spec import Rotary, Weights

OUTLIER = 4  # times a norm's median gain


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    head_norms: tuple[Norm, Norm] | None
    out: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix
    window: int | None


class Decoder:
    def __init__(self, weights: Weights, kernels: ReferenceKernels, context: int, int8: bool = False) -> None:
        spec = self.spec = weights.spec
        self.kernels = kernels
        names = spec.tensor_shapes()

        def vector(name: str) -> Tensor:
            return weights.read(name).to(kernels.device, torch.float32, copy=True)

        def bias(name: str) -> Tensor | None:
            return vector(f"{name}.bias") if f"{name}.bias" in names else None

        def matrix(name: str, int8: bool = int8) -> Matrix:
            return (kernels.pack_int8 if int8 else kernels.pack)(weights.read(f"{name}.weight"), bias(name))

        def norm(name: str) -> Norm:
            return Norm(vector(f"{name}.weight"), bias(name), spec.norm_eps, spec.layer_norm)

        def layer(name: str, window: int | None) -> Layer:
            return Layer(
                attention_norm=norm(f"{name}.attention_norm"),
                qkv=matrix(f"{name}.qkv"),
                head_norms=(norm(f"{name}.query_norm"), norm(f"{name}.key_norm"))
                if spec.head_norms
                else None,
                out=matrix(f"{name}.out"),
                mlp_norm=norm(f"{name}.mlp_norm"),
                up=matrix(f"{name}.up"),
                down=matrix(f"{name}.down"),
                window=window,
            )

        self.final_norm = norm("final_norm")
        # Outliers in the head's input multiply its rounding errors straight into the logits, as in GPT-2.
        small_head = int8 and not has_outliers(weights.read("final_norm.weight"))
        self.embedding = matrix("embed", small_head and spec.tied_head)
        self.head = self.embedding if spec.tied_head else matrix("head", small_head)
        self.positions = None if spec.rotary else matrix("positions", False)
        self.rotary = rotary_table(spec.rotary, context).to(kernels.device) if spec.rotary else None
        self.layers = [layer(f"layers.{index}", window) for index, window in enumerate(spec.windows)]

    def forward(self, batch: PagedBatch, pool: KVPool) -> Tensor:
        """[outputs, vocabulary]. Every token's keys and values are left in the pool."""
        ops, spec = self.kernels, self.spec
        stream = ops.embed(self.embedding, batch.token_ids)
        # Each addition to the stream is left for the next norm to make, which reads it anyway.
        update = ops.embed(self.positions, batch.positions) if self.positions else None
        for layer, kv in zip(self.layers, pool.layers, strict=True):
            x = ops.add_norm(stream, update, layer.attention_norm)
            queries = ops.rotate_and_store(ops.linear(x, layer.qkv), kv, batch, self.rotary, layer.head_norms)
            x = ops.attention(queries, kv, batch, spec.attention_scale, causal=True, window=layer.window)
            if layer is self.layers[-1]:
                # No later attention will look at these tokens, so only rows that need logits go on.
                x, stream = ops.take_rows(x, batch.output_rows), ops.take_rows(stream, batch.output_rows)
            x = ops.add_norm(stream, ops.linear(x, layer.out), layer.mlp_norm)
            x = ops.activate(ops.linear(x, layer.up), spec.activation, spec.gated)
            update = ops.linear(x, layer.down)
        return ops.linear(ops.add_norm(stream, update, self.final_norm), self.head)


def has_outliers(gains: Tensor) -> bool:
    return not gains.is_meta and bool(gains.abs().max() > OUTLIER * gains.abs().median())


def rotary_table(rotary: Rotary, positions: int) -> Tensor:
    """[positions, head_size]: cosines, then sines. The angles are rounded to fp32, as in training."""
    angles = np.outer(np.arange(positions, dtype=np.float32), np.array(rotary.frequencies, np.float32))
    turns = [wave(angles, dtype=np.float64) * rotary.gain for wave in (np.cos, np.sin)]
    return torch.from_numpy(np.concatenate(turns, axis=1, dtype=np.float32))
