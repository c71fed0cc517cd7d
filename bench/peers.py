"""python bench/peers.py [MODEL]: tokenloom beside llama.cpp and transformers, on this machine's CPU.

All run in this process, on random token ids with speculation off, and take turns round by round. llama.cpp
pays nothing for sampling, and each of its figures is the better of flash attention on and off.
If MODEL is a GGUF file, both engines run that file. Otherwise MODEL, which has Llama's shape, races llama.cpp
in two formats, and GPT-2 races transformers.
"""

import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import gguf
import llama_cpp
import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM

from tokenloom.core.build import build_engine
from tokenloom.devices.choice import describe_device
from tokenloom.options import DEFAULT_MODEL, Options
from tokenloom.params import SamplingParams
from tokenloom.request import Request
from tokenloom_kernels.cpu.backend import CpuKernels
from tokenloom_kernels.cpu.team import usable_cores
from tokenloom_weights.checkpoint import Checkpoint, open_checkpoint
from tokenloom_weights.gguf_files.naming import GgufFiles
from tokenloom_weights.locate import locate
from tokenloom_weights.spec import CheckpointError, DenseSpec

ROUNDS, GPT2 = 3, "openai-community/gpt2"

# Reads prompts, of which the first so many tokens were its last call's, and makes so many tokens for each.
# It gives the seconds to the first token and to the last.
Generate = Callable[[list[list[int]], int, int], tuple[float, float]]


def ours(checkpoint: Checkpoint, options: Options) -> Generate:
    engine = build_engine(checkpoint, CpuKernels(checkpoint.dtype), options)

    def generate(prompts: list[list[int]], known: int, tokens: int) -> tuple[float, float]:
        for prompt in prompts:
            engine.scheduler.add(
                Request(prompt=prompt, params=SamplingParams(temperature=0), max_tokens=tokens)
            )
        outcomes = []
        while engine.scheduler.busy:
            outcomes += [event.outcome for event in engine.step() if event.outcome]
        return outcomes[0].first_token, outcomes[-1].finished

    return generate


def write_gguf(checkpoint: Checkpoint, kind: gguf.GGMLQuantizationType, path: Path) -> None:
    """Only for timing: it has no tokenizer, and its rotary pairs are left in our order."""
    spec, writer = checkpoint.spec, gguf.GGUFWriter(path, "llama")
    attention, mlp = spec.layers[0].attention, spec.layers[0].mlp
    if attention is None or not isinstance(mlp, DenseSpec):
        sys.exit(f"This model's layers aren't Llama's. Name its GGUF file, or a model like {DEFAULT_MODEL}.")
    sizes = {
        "context_length": spec.max_context,
        "embedding_length": spec.hidden_size,
        "feed_forward_length": mlp.size,
        "block_count": len(spec.layers),
        "vocab_size": spec.vocab_size,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    writer.add_tokenizer_model("none")
    queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
    parts: dict[str, dict[str, int]] = {
        "qkv": {"attn_q": queries, "attn_k": keys, "attn_v": keys},
        "up": {"ffn_gate": mlp.size, "ffn_up": mlp.size},
    }
    names = {"embed": "token_embd", "head": "output", "final_norm": "output_norm", "out": "attn_output"}
    names |= {"mixer_norm": "attn_norm", "mlp_norm": "ffn_norm", "down": "ffn_down"}
    for name, shape in spec.tensor_shapes().items():
        *layer, own, role = name.replace("layers.", "blk.").split(".")
        if role != "weight" or own not in parts | names:
            sys.exit(f"This model has {name}, and Llama has not. Name one shaped like {DEFAULT_MODEL}.")
        rows = parts.get(own) or {names[own]: shape[0]}
        for part, tensor in zip(rows, checkpoint.read(name).float().split(list(rows.values())), strict=True):
            stored = kind if tensor.dim() == 2 else gguf.GGMLQuantizationType.F32
            writer.add_tensor(
                ".".join([*layer, part, "weight"]), gguf.quantize(tensor.numpy(), stored), raw_dtype=stored
            )
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def llama(model: object, flash: bool) -> Generate:
    def context_for(sequences: int) -> object:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.flash_attn_type = 4096, sequences, int(flash)
        settings.n_threads = settings.n_threads_batch = usable_cores()
        return llama_cpp.llama_init_from_model(model, settings)

    contexts, batch = {count: context_for(count) for count in (1, 16)}, llama_cpp.llama_batch_init(2048, 0, 1)

    def generate(prompts: list[list[int]], known: int, tokens: int) -> tuple[float, float]:
        context, length, times = contexts[len(prompts)], len(prompts[0]), [time.perf_counter()]
        for number in range(len(prompts)):  # a recurrent state can't be removed for all sequences at once
            llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), number, known, -1)
        for span in [range(known, length), *(range(at, at + 1) for at in range(length, length + tokens - 1))]:
            cells = [(number, at) for number in range(len(prompts)) for at in span]
            batch.n_tokens = len(cells)
            for row, (number, at) in enumerate(cells):
                batch.token[row], batch.logits[row] = prompts[number][at % length], at == span[-1]
                batch.pos[row], batch.seq_id[row][0], batch.n_seq_id[row] = at, number, 1
            if llama_cpp.llama_decode(context, batch):
                sys.exit("llama.cpp refused a batch.")
            llama_cpp.llama_synchronize(context)
            times.append(time.perf_counter())
        return times[1] - times[0], times[-1] - times[0]

    return generate


def transformers(name: str) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.inference_mode()
    def generate(prompts: list[list[int]], known: int, tokens: int) -> tuple[float, float]:
        ids, cache, times = torch.tensor(prompts), None, [time.perf_counter()]
        for _ in range(tokens):
            result = model(ids, past_key_values=cache, logits_to_keep=1)
            ids, cache = result.logits.argmax(-1), result.past_key_values
            times.append(time.perf_counter())
        return times[1] - times[0], times[-1] - times[0]

    return generate


def fresh(count: int) -> list[int]:
    return random.choices(range(1000, 30000), k=count)


def short_round(generate: Generate) -> dict[str, float]:
    first, last = generate([fresh(32)], 0, 64)
    return {
        "Decode, short context": 63 / (last - first),
        "Prefill, 512 tokens": 512 / generate([fresh(512)], 0, 1)[0],
    }


def full_round(generate: Generate) -> dict[str, float]:
    """The long prompt is only ever added to, since llama.cpp can't rewind a recurrent state."""
    figures, long = short_round(generate), fresh(2048)
    cold, _ = generate([long], 0, 1)
    first, last = generate([long + fresh(32)], 2048, 32)
    return figures | {
        "Decode at 2,048 tokens": 31 / (last - first),
        "Prefill, 2,048 tokens": 2048 / cold,
        "32 new tokens after 2,048 cached": 32 / first,
        "16 requests at once": 16 * 64 / generate([fresh(32) for _ in range(16)], 0, 64)[1],
    }


def race(title: str, one_round: Callable[[Generate], dict[str, float]], *runners: Generate) -> None:
    """The first is ours."""
    for generate in runners:
        generate([fresh(64)], 0, 4)
    rounds = [[one_round(generate) for generate in runners] for _ in range(ROUNDS)]
    table = Table("Tokens a second", "tokenloom", "Peer", "Ratio", title=title, box=None)
    for name in rounds[0][0]:
        own, *others = (statistics.median(each[name] for each in side) for side in zip(*rounds, strict=True))
        table.add_row(name, f"{own:.1f}", f"{max(others):.1f}", f"{own / max(others):.2f}")
    Console().print(table)


def race_llama(title: str, own: Generate, file: Path) -> None:
    model = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
    if not model:
        sys.exit(f"llama.cpp can't load {file}. Name another model.")
    race(f"llama.cpp, {title}", full_round, own, llama(model, True), llama(model, False))


def main(name: str = DEFAULT_MODEL) -> None:
    print(
        describe_device(torch.device("cpu")),
        f"{usable_cores()} cores, llama-cpp-python {llama_cpp.__version__}",
    )
    checkpoint, quiet = open_checkpoint(name), llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(quiet, None)
    llama_cpp.llama_backend_init()
    plain = Options(speculate="off")
    if isinstance(found := locate(name), GgufFiles):
        race_llama(checkpoint.name, ours(checkpoint, plain), found.folder.path(found.files[0]))
        return
    for options, kind in ((plain, "BF16"), (replace(plain, quantize="int8"), "Q8_0")):
        with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
            write_gguf(checkpoint, gguf.GGMLQuantizationType[kind], Path(file.name))
            race_llama(kind, ours(checkpoint, options), Path(file.name))
    race("transformers, GPT-2 in fp32", short_round, ours(open_checkpoint(GPT2), plain), transformers(GPT2))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except CheckpointError as error:
        sys.exit(str(error))
