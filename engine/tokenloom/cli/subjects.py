"""Starts or finds what `tokenloom bench` measures, and hands it over as targets."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import version

from tokenloom.cli.child import child_server
from tokenloom.cli.remote import connect
from tokenloom.cli.terminal import note
from tokenloom.errors import LoadError
from tokenloom.options import Options
from tokenloom_bench.records import Target
from tokenloom_bench.remote import remote_target

OURS = "tokenloom"
SHARED_POOL_TOKENS = 32_768  # so that two servers fit one GPU


class Subjects:
    def __init__(self, stack: ExitStack, options: Options) -> None:
        self._stack, self._options = stack, options
        self.targets: list[Target] = []
        self.variants: list[Target] = []
        self.setting = {"versions": ", ".join(f"{name} {version(name)}" for name in (OURS, "torch", "numba"))}

    def add_servers(self, urls: list[str], api_key: str | None, model: str | None) -> None:
        for url in urls:
            target = remote_target(self._stack.enter_context(connect(url, api_key)), model=model)
            if target.name in self.setting:
                target = replace(target, name=f"{target.name} ({len(self.targets) + 1})")
            self.targets.append(target)
            self.setting[target.name] = target.model

    def add_model(self, model: str, with_int8: bool) -> None:
        from tokenloom_weights.checkpoint import open_checkpoint
        from tokenloom_weights.spec import CheckpointError

        note(f"Starting {model}.")
        try:
            checkpoint, options = open_checkpoint(model), self._options
        except CheckpointError as error:
            raise LoadError(str(error)) from error
        if with_int8 := with_int8 and options.quantize == "none" and not checkpoint.block_types:
            pool = options.kv_cache_tokens or max(SHARED_POOL_TOKENS, options.max_context or 0)
            options = replace(options, kv_cache_tokens=pool)
        self.targets.append(self._start(OURS, model, options))
        if with_int8:
            self.variants.append(
                self._start(f"{OURS}, int8", model, replace(options, quantize="int8", cache_dir=None))
            )

    def add_random(self, shape: str) -> None:
        import torch

        from tokenloom.benchmark.in_process import roofline_of, stream_words
        from tokenloom.core.build import build_engine
        from tokenloom.core.thread import EngineThread
        from tokenloom.devices.choice import choose_device, choose_dtype, describe_device, open_kernels
        from tokenloom_weights.synthetic import CONFIGS, RandomWeights, spec_of

        if shape not in CONFIGS:
            raise LoadError(f"--random must be one of {', '.join(CONFIGS)}, not {shape!r}.")
        options, device = self._options, choose_device(self._options)
        weights = RandomWeights(spec_of(shape), device)
        kernels = open_kernels(options, device, choose_dtype(options, device, torch.bfloat16))
        thread = EngineThread(build_engine(weights, kernels, options))
        self._stack.callback(thread.close)
        target = Target(OURS, partial(stream_words, thread), shape, ours=True)
        context = thread.engine.runner.context
        self.targets.append(replace(target, context=lambda: context, roofline=partial(roofline_of, thread)))
        self.setting[OURS] = f"{shape} with random weights; {describe_device(device)}; {kernels.describe()}"

    def _start(self, name: str, model: str, options: Options) -> Target:
        table = self._stack.enter_context(child_server(model, options))
        client = self._stack.enter_context(connect(table.pop("URL"), None))
        self.setting[name] = "; ".join(f"{key}: {value}" for key, value in table.items())
        return remote_target(client, name)
