"""Builds a decoder from a model's weights, giving each layer the mixer and the MLP that its spec names.

A new kind of layer is a spec in `tokenloom_weights/spec.py`, a file like `attention.py` or `dense.py`, and a
line in one of the two tables below. The spec lists the layer's matrices and norms, and a family then puts it
in a `LayerSpec`. The decoder's loop stays as it is. Two things take more:

- Arithmetic that no operation does yet needs a new one, in `tokenloom_kernels/interface.py` and in each back
  end, and a check in `devices/checks.py`. Plain PyTorch won't do: a recorded step replays only operations.
- A mixer remembers keys and values, or a state like that of `delta.py`. Any other kind of memory needs a
  place in `tokenloom_kernels/pages.py`. `cache/states.py` keeps any that can't be rewound.
"""

from collections.abc import Callable
from typing import Any

from tokenloom.model.attention import load_attention
from tokenloom.model.decoder import Decoder, FeedForward, Layer, Mixer
from tokenloom.model.delta import load_delta
from tokenloom.model.dense import load_dense
from tokenloom.model.ends import CappedHead, Embedding, Head, ScaledEmbedding
from tokenloom.model.experts import load_experts
from tokenloom.model.gemma import NormedMixer, load_gemma_mlp
from tokenloom.model.quantisation import Formats
from tokenloom.model.readers import ONE_READER, Readers, reported
from tokenloom.model.weight_reader import WeightReader
from tokenloom_kernels.interface import Kernels
from tokenloom_weights.spec import (
    AttentionSpec,
    DeltaSpec,
    DenseSpec,
    ExpertsSpec,
    GemmaMLPSpec,
    LayerSpec,
    Weights,
)

MIXERS: dict[type, Callable[[Any, WeightReader], Mixer]] = {
    AttentionSpec: load_attention,
    DeltaSpec: load_delta,
}
MLPS: dict[type, Callable[[Any, WeightReader], FeedForward]] = {
    DenseSpec: load_dense,
    ExpertsSpec: load_experts,
    GemmaMLPSpec: load_gemma_mlp,
}


def load_decoder(
    weights: Weights, kernels: Kernels, context: int, formats: Formats, readers: Readers = ONE_READER
) -> Decoder:
    """`context` is the most positions that it will be asked for. `formats` says which matrices to round."""
    spec = weights.spec
    read = WeightReader(weights, kernels, formats, context, spec.modules())
    with readers.at_work() as pool:
        ends = [pool.submit(read.embedding)] + ([] if spec.tied_head else [pool.submit(read.matrix, "head")])
        layers = [
            pool.submit(load_layer, at, layer, read.in_layer(at)) for at, layer in enumerate(spec.layers)
        ]
        kernels.prepare()  # meanwhile
        loaded_layers, table, head = tuple(reported(layers)), ends[0].result(), ends[-1].result()
    gain = spec.embedding_gain
    return Decoder(
        spec=spec,
        kernels=kernels,
        embedding=Embedding(table) if gain == 1 else ScaledEmbedding(table, gain),
        head=Head(head) if spec.logit_cap is None else CappedHead(head, spec.logit_cap),
        positions=read.matrix("positions") if spec.learned_positions else None,
        layers=loaded_layers,
        final_norm=read.norm("final_norm", gain=spec.logit_gain),  # which the head passes on
        matrices=read.packed,
    )


def load_layer(index: int, spec: LayerSpec, read: WeightReader) -> Layer:
    mixer = MIXERS[type(spec.mixer)](spec.mixer, read)
    return Layer(
        mixer_norm=read.norm("mixer_norm"),
        mixer=NormedMixer(mixer, read.norm("mixer_end_norm")) if spec.mixer_end_norm else mixer,
        mlp_norm=read.norm("mlp_norm"),
        mlp=MLPS[type(spec.mlp)](spec.mlp, read),
        memory=index if spec.mixer.borrows_from is None else spec.mixer.borrows_from,
    )
