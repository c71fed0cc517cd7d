"""What the compiler's output shows about the Triton kernels, for GPUs that needn't be present.

CAPABILITIES in the environment, such as "90" or "80,90", leaves out the other GPUs.
"""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pytest

pytest.importorskip("triton")

from tokenloom_kernels.cuda import attention_plan

pytestmark = pytest.mark.slow

HERE, SOURCES = Path(__file__).parent, Path(attention_plan.__file__).parent
SHARED_KB = {80: 163, 89: 99, 90: 227, 120: 99}  # the most that one program may have
CAPABILITIES = [int(each) for each in os.environ.get("CAPABILITIES", "80,89,90,120").split(",")]
INT8_SPILL = 192  # bytes. To spill none, a tile would have to take half as many keys
PRODUCTS = ("_linear", "_routed_linear")


class Build(NamedTuple):
    capability: int
    kernels: list[dict[str, Any]]

    @property
    def attention(self) -> list[dict[str, Any]]:
        found = [kernel for kernel in self.kernels if kernel["name"] == "_attend"]
        assert found
        return found


def run_compiled(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Python, with Triton's interpreter off."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE.parents[1]), env.get("PYTHONPATH")]))
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def builds() -> list[Build]:
    def build(capability: int) -> Build:
        done = run_compiled(str(HERE / "compile_launches.py"), str(capability))
        assert done.returncode == 0, done.stderr
        return Build(capability, json.loads(done.stdout))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(build, CAPABILITIES))


@pytest.mark.skipif(set(CAPABILITIES) != set(SHARED_KB), reason="each GPU uses only some")
def test_every_tiling_is_among_those_compiled(builds: list[Build]) -> None:
    defined = [value for value in vars(attention_plan).values() if isinstance(value, attention_plan.Tiling)]
    compiled = {
        (kernel["constants"]["ROWS"], kernel["constants"]["KEYS"], kernel["warps"])
        for build in builds
        for kernel in build.attention
    }
    assert compiled == {(tiling.rows, tiling.keys, tiling.warps) for tiling in defined}


def test_every_kernel_fits_shared_memory(builds: list[Build]) -> None:
    for capability, kernels in builds:
        assert not [kernel for kernel in kernels if kernel["shared"] > SHARED_KB[capability] * 1024]


def test_no_kernel_spills_registers_but_a_few_in_attentions_wide_tiles_for_int8(builds: list[Build]) -> None:
    for capability, kernels in builds:
        for kernel in kernels:
            crowded = kernel["int8_kv"] and kernel["constants"].get("ROWS", 0) > attention_plan.NARROW.rows
            assert kernel["stack"] <= (INT8_SPILL if crowded else 0), (capability, kernel)


def test_the_delta_rule_fetches_tokens_ahead_and_is_compiled_once_for_any_step_and_layer(
    builds: list[Build],
) -> None:
    found = [[kernel for kernel in build.kernels if kernel["name"] == "_recur"] for build in builds]
    assert [len(kernels) for kernels in found] == [int(each in (89, 90)) for each in CAPABILITIES]
    assert all(kernel["prefetches"] for kernels in found for kernel in kernels)


def test_attention_uses_tensor_cores_for_16_bits_and_never_rounds_fp32_for_them(builds: list[Build]) -> None:
    for build in builds:
        for kernel in build.attention:
            by_warp_group = build.capability == 90 and kernel["constants"]["ROWS"] >= 64
            instruction = "wgmma.mma_async" if by_warp_group else "mma.sync"
            assert kernel["products"] == ([instruction] if kernel["bits"] == 16 else []), kernel


def test_attention_fetches_keys_ahead_in_16_byte_pieces(builds: list[Build]) -> None:
    assert not [kernel for build in builds for kernel in build.attention if not kernel["prefetches"]]


def test_a_model_compiles_attention_once_for_each_tiling_whatever_the_step(builds: list[Build]) -> None:
    for build in builds:
        counts = Counter(
            (kernel["model"], kernel["exact"] or kernel["bits"] == 32) for kernel in build.attention
        )
        assert all(count == (1 if one_tiling else 2) for (_, one_tiling), count in counts.items())


def test_the_exact_product_uses_one_instruction_in_all_its_tiles(builds: list[Build]) -> None:
    for capability, kernels in builds:
        tiles = [kernel for kernel in kernels if kernel["name"] == "_linear" and kernel["bits"] == 16]
        assert len({kernel["constants"]["TILE_ROWS"] for kernel in tiles}) == 3
        assert {tuple(kernel["products"]) for kernel in tiles} == {
            ("wgmma.mma_async" if capability == 90 else "mma.sync",)
        }


def test_the_experts_product_uses_that_instruction_too_on_weights_fetched_ahead(builds: list[Build]) -> None:
    found = [
        (build.capability, k) for build in builds for k in build.kernels if k["name"] == "_routed_linear"
    ]
    assert found
    for capability, kernel in found:
        assert kernel["products"] == ["wgmma.mma_async" if capability == 90 else "mma.sync"], kernel
        assert kernel["prefetches"], kernel


def test_a_product_unpacks_blocks_in_the_threads_that_multiply_them_from_words_fetched_ahead(
    builds: list[Build],
) -> None:
    for _, kernels in builds:
        products = [
            kernel for kernel in kernels if kernel["name"] in PRODUCTS and kernel["constants"]["LAYOUT"]
        ]
        assert products
        assert not [kernel for kernel in products if kernel["loop_work"] or not kernel["prefetches"]]


def test_no_product_is_left_running_on_registers_that_the_assembler_may_reuse(builds: list[Build]) -> None:
    assert not [kernel for build in builds for kernel in build.kernels if kernel["registers_in_flight"]]


def test_the_search_for_such_products_finds_ours_once_they_are_not_made_to_wait() -> None:
    done = run_compiled(str(HERE / "wgmma_hazard.py"))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["_attend", "_linear"]


def test_nothing_is_compiled_once_the_engine_has_started() -> None:
    done = run_compiled(str(HERE / "late_launches.py"))
    assert done.returncode == 0, done.stderr
    reports = json.loads(done.stdout)
    assert {model: report["late"] for model, report in reports.items() if report["late"]} == {}
    # Real models have round widths, and for those the start-up check has tried every one.
    unchecked = {model: report["unchecked"] for model, report in reports.items() if "odd" not in model}
    assert unchecked == {model: [] for model in unchecked}
    kernels = re.findall(r"(_\w+)\[.*\]\(", "".join(path.read_text() for path in SOURCES.glob("*.py")))
    assert {name for report in reports.values() for name in report["served"]} == set(kernels)


def test_a_cpu_without_the_interpreter_is_refused_with_the_cure() -> None:
    done = run_compiled(
        "-c",
        "import torch; from tokenloom_kernels.cuda.backend import CudaKernels;"
        "CudaKernels(torch.device('cpu'), torch.float32)",
    )
    assert "DeviceError" in done.stderr
    assert "set TRITON_INTERPRET=1" in done.stderr
