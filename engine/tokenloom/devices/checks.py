"""Holds a back end to the reference, on this machine and at a model's own widths.

`tokenloom doctor` prints these checks, and on CUDA the engine won't start unless they pass. Each makes the
calls of `example_calls.py` three times: on the back end, on the reference in fp32, which is taken as the
truth, and on the reference in the model's dtype, which shows how far from the truth rounding alone leads.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch

from tokenloom.devices import example_delta, example_experts
from tokenloom.devices.example_calls import ExampleCalls
from tokenloom.devices.example_inputs import Results
from tokenloom.devices.recording_check import replay_failure
from tokenloom.devices.rounding import difference, worst_error
from tokenloom.errors import LoadError
from tokenloom.model.runner import Runner
from tokenloom_kernels.formats import FLOAT, FORMATS, INT8, WeightFormat
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.spec import DeltaSpec, LayerSpec, ModelSpec


class Check(NamedTuple):
    name: str
    failure: str | None


class Case(NamedTuple):
    call: Callable[..., Iterator[Results]]  # a method of ExampleCalls, or a function of one
    # It is tried for each kind of this in the model. A layer that has no such part gives None.
    part: Callable[[LayerSpec], object] = lambda layer: ()
    format: WeightFormat | None = None  # of its matrices, if it has any
    int8_kv: bool = False

    @property
    def name(self) -> str:
        prefix = f"{self.format.name}_" if self.format and self.format is not FLOAT else ""
        return prefix + "int8_kv_" * self.int8_kv + self.call.__name__

    def layers(self, spec: ModelSpec) -> Collection[LayerSpec]:
        return {self.part(layer): layer for layer in spec.layers if self.part(layer) is not None}.values()

    def run(self, ops: Kernels, tested: Kernels, spec: ModelSpec, layer: LayerSpec) -> Iterator[Results]:
        calls = ExampleCalls(ops, tested, spec, layer, self.int8_kv)
        return self.call(calls, self.format) if self.format else self.call(calls)


def matrix_shapes(layer: LayerSpec) -> object:
    return (*layer.mixer.modules(1).values(), *layer.mlp.modules(1).values())


def attention_shape(layer: LayerSpec) -> object:
    """A layer that borrows its keys and values attends as its lender does."""
    mixer = layer.attention
    return mixer and replace(mixer, normed_values=False, keys_as_values=False, borrows_from=None)


def delta_of(layer: LayerSpec) -> DeltaSpec | None:
    return layer.mixer if isinstance(layer.mixer, DeltaSpec) else None


def cases_for(spec: ModelSpec, formats: Collection[WeightFormat], int8_kv: bool = False) -> list[Case]:
    """One for each operation that the model uses, and for a product, one in each format."""
    return [case for case in possible_cases(spec, formats, int8_kv) if case.layers(spec)]


def possible_cases(spec: ModelSpec, formats: Collection[WeightFormat], int8_kv: bool) -> Iterator[Case]:
    experts = attrgetter("experts")
    for format in formats:
        yield Case(ExampleCalls.embed, format=format)
        yield Case(ExampleCalls.linear, matrix_shapes, format)
        yield Case(ExampleCalls.logits, format=format)
        yield Case(example_experts.routed_linear, experts, format)
    yield Case(ExampleCalls.join)
    yield Case(ExampleCalls.take_rows)
    yield Case(ExampleCalls.add_norm)
    yield Case(ExampleCalls.activate, lambda layer: layer.mlp)
    for int8 in (False, True) if int8_kv else (False,):
        yield Case(ExampleCalls.rotate_and_store, attrgetter("attention"), int8_kv=int8)
        yield Case(ExampleCalls.attention, attention_shape, int8_kv=int8)
    yield Case(example_delta.gated_delta, delta_of)
    yield Case(example_delta.gate, lambda layer: example_delta.gate_widths(layer, spec.hidden_size) or None)
    yield Case(example_experts.router, experts)
    yield Case(example_experts.route, experts)
    yield Case(example_experts.combine, experts)
    if spec.embedding_gain != 1 or any(len(layer.mlp.parts) > 1 for layer in spec.layers):
        yield Case(ExampleCalls.add_scale)
    if spec.logit_cap:
        yield Case(ExampleCalls.cap)
    yield Case(ExampleCalls.sample)
    yield Case(ExampleCalls.score)


def attempt(check: Callable[[], str | None]) -> str | None:
    try:
        return check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler or a driver may fail in any way
        return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def check_kernels(
    kernels: Kernels, spec: ModelSpec, formats: Collection[WeightFormat] = FORMATS, int8_kv: bool = False
) -> Iterator[Check]:
    for case in cases_for(spec, formats, int8_kv):
        failures = (attempt(partial(compare, case, kernels, spec, layer)) for layer in case.layers(spec))
        yield Check(case.name, next(filter(None, failures), None))


def compare(case: Case, kernels: Kernels, spec: ModelSpec, layer: LayerSpec) -> str | None:
    """How the back end's results differ from the reference's, if they do by more than rounding."""
    wide, narrow = (ReferenceKernels(kernels.device, dtype) for dtype in (torch.float32, kernels.dtype))
    # If the back end has its own way of rounding to a format, the truth is the unrounded weights.
    true_case = case._replace(format=FLOAT) if case.format is INT8 and not kernels.plain_formats else case
    runs = (case, kernels), (true_case, wide), (case, narrow)
    results = (each.run(ops, kernels, spec, layer) for each, ops in runs)
    for found, truth, rounded in zip(*results, strict=True):
        roundings = [
            max(error, found.least_rounding) for error in map(worst_error, rounded.tensors, truth.tensors)
        ]
        if found.same_first_row:  # a lone row has too few numbers to show the worst that rounding does
            roundings = [max(roundings)] * len(roundings)
        if failure := next(filter(None, map(difference, found.tensors, truth.tensors, roundings)), None):
            return failure
        rows = [tensor[0] for tensor in found.tensors if found.same_first_row]
        if kernels.exact and not all(row.equal(rows[0]) for row in rows):
            return "a row's bits depend on its batch"
    return None


def check_recordings(runner: Runner) -> Check:
    def record_and_replay() -> str | None:
        runner.record()
        return replay_failure(runner)

    return Check("recorded steps", attempt(record_and_replay))


def require_kernels(
    kernels: Kernels, spec: ModelSpec, formats: Collection[WeightFormat], int8_kv: bool = False
) -> None:
    for name, failure in check_kernels(kernels, spec, formats, int8_kv):
        if failure:
            raise LoadError(
                f"The {name} kernel fails its check on this GPU ({failure}). "
                "--kernels reference works around it, slowly, and `tokenloom doctor` checks the rest."
            )


def require_recordings(runner: Runner) -> None:
    if failure := check_recordings(runner).failure:
        raise LoadError(f"CUDA graphs fail on this GPU ({failure}). --no-cuda-graphs works around it.")
