"""tokenloom doctor"""

import platform
from contextlib import closing
from typing import Annotated

import typer

from tokenloom.cli.flags import flag, with_engine_flags
from tokenloom.cli.terminal import note, show_table
from tokenloom.errors import LoadError
from tokenloom.options import Options


@with_engine_flags
def doctor(
    options: Options,
    model: Annotated[
        str | None,
        flag("model", "Check at this model's widths and in its formats, in place of six small ones."),
    ] = None,
) -> None:
    """Show the device, and check each kernel on it."""
    import torch

    from tokenloom.devices import nvidia
    from tokenloom.devices.checks import check_kernels, check_recordings
    from tokenloom.devices.choice import choose_device, choose_dtype, describe_device, open_kernels
    from tokenloom.model.loading import load_decoder
    from tokenloom.model.quantisation import choose_formats, formats_in
    from tokenloom.model.runner import Runner
    from tokenloom_kernels.block_formats import IQ4_NL, Q4_K, Q6_K, Q8_0
    from tokenloom_kernels.formats import FORMATS
    from tokenloom_kernels.operands import DeviceError, StepShape
    from tokenloom_weights.checkpoint import open_checkpoint
    from tokenloom_weights.spec import CheckpointError
    from tokenloom_weights.synthetic import RandomWeights, spec_of

    small = {
        name: spec_of(name)
        for name in (
            "tiny-gpt2",
            "tiny-llama",
            "tiny-qwen3",
            "tiny-gpt-oss",
            "tiny-gemma4",
            "tiny-qwen3.5-moe",
        )
    }
    try:
        device, checkpoint = choose_device(options), open_checkpoint(model) if model else None
        dtype = choose_dtype(options, device, checkpoint.dtype if checkpoint else torch.bfloat16)
        kernels = open_kernels(options, device, dtype)
    except (CheckpointError, DeviceError) as error:
        raise LoadError(str(error)) from error
    show_table(
        {
            "software": f"Python {platform.python_version()}, torch {torch.__version__}",
            "device": describe_device(device),
            "kernels": f"{kernels.describe()}, {str(dtype).removeprefix('torch.')}",
        }
    )
    formats = [*FORMATS, Q4_K, Q6_K, Q8_0, IQ4_NL]  # these four have a way each of keeping their codes
    if checkpoint:
        formats = list(dict.fromkeys([*FORMATS, *formats_in(choose_formats(checkpoint, options.quantize))]))
    results: dict[str, str] = {}
    cures = set()
    with closing(kernels):
        for shape, spec in ({checkpoint.name: checkpoint.spec} if checkpoint else small).items():
            int8_kv = options.kv_dtype == "int8" or spec is small["tiny-qwen3.5-moe"]
            for name, failure in check_kernels(kernels, spec, formats, int8_kv):
                results.setdefault(name, "ok")
                if failure:
                    results[name] = f"FAILED at the widths of {shape}: {failure}"
                    cures.add("--kernels reference works around a failed kernel, slowly.")
        weights = RandomWeights(small["tiny-llama"], device)
        decoder = load_decoder(weights, kernels, 256, choose_formats(weights))
        name, failure = check_recordings(Runner(decoder, 64, StepShape(64, 16, 16, 64), 256))
        results[name] = f"FAILED: {failure}" if failure else "ok"
        if failure:
            cures.add("--no-cuda-graphs works around a failed recording.")
    print()
    show_table(results)
    if device.type == "cpu" and options.device == "auto" and nvidia.card():
        cures.add("The NVIDIA card can't be used: see the warning above.")
    for cure in sorted(cures):
        note(cure, "red")
    raise typer.Exit(bool(cures))
