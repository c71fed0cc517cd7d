"""The forms that this processor wouldn't choose, each in a process of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tokenloom_kernels.cpu.forms import FEATURES, choose_form

pytestmark = pytest.mark.slow

KERNEL_TESTS = [Path(__file__).with_name(f"test_{name}.py") for name in ("operations", "blocks", "experts")]
# These kernels use no form's own instructions, so they are compiled for only one form of each width.
WIDTH_TESTS = [Path(__file__).with_name(f"test_{name}.py") for name in ("delta", "int8_kv")]
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
ZEN_4 = "+sse2,+sse4a,+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512dq,+avx512bf16"
HASWELL = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+sse2,+ssse3,+avx,+avx2,+fma,+f16c"}


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@x86_only
@pytest.mark.parametrize(
    ("features", "name"),
    [
        ("avx2 fma avx512f avx512bw avx512bf16 sse4a", "avx512-bf16"),
        ("avx2 fma avx512f avx512bw avx512bf16", "avx512"),
        ("avx2 fma", "avx2"),
        ("avx", "portable"),
    ],
)
def test_the_form_follows_the_processors_features(features, name):
    assert choose_form(frozenset(features.split())).name == name


@pytest.mark.parametrize(
    "form", sorted({"avx512-bf16", "avx512", "avx2", "neon"} - {choose_form(FEATURES).name})
)
def test_another_form_passes_the_kernel_tests(form):
    # Most processors with AVX2 have no VNNI, and multiply bytes in another way.
    processor = HASWELL if form == "avx2" and "avx2" in FEATURES else {}
    tests = KERNEL_TESTS + WIDTH_TESTS * (form == "avx2")
    python("-m", "pytest", "-q", *tests, "-k", "bf16", TOKENLOOM_CPU_FORM=form, **processor)


@x86_only
def test_the_oldest_x86_processor_passes_the_kernel_tests():
    tests = KERNEL_TESTS + WIDTH_TESTS
    python("-m", "pytest", "-q", *tests, "-k", "fp16", NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="+sse2")


TILE_ASSEMBLY = """
import numba, numpy as np
from tokenloom_kernels.cpu.instruction import decode
from tokenloom_kernels.cpu.matmul import Linear, panel_product
from tokenloom_kernels.cpu.memory import pointer

product_6 = panel_product(6)

@numba.njit("void(int64)")
def run(words):
    op = decode(Linear, pointer(words, np.int64(0)), np.uint16(0))
    product_6(op, words, words, op.weights, words)

print(*product_6.inspect_asm().values())
"""


@x86_only
def test_the_pair_product_compiles_to_its_instruction_with_the_tile_in_registers():
    assembly = python("-c", TILE_ASSEMBLY, NUMBA_CPU_NAME="znver4", NUMBA_CPU_FEATURES=ZEN_4).splitlines()
    assert sum("vdpbf16ps" in line and "zmm" in line for line in assembly) >= 24
    assert not [line for line in assembly if "zmm" in line and "(%rsp)" in line]


ARM_ASSEMBLY = """
from llvmlite import binding, ir
from tokenloom_kernels.cpu.blocks.codes import look_up
from tokenloom_kernels.cpu.blocks.dots import BYTES, WORDS, dot_signed

module = ir.Module()
function = ir.Function(module, ir.FunctionType(WORDS, [BYTES.as_pointer(), BYTES, BYTES, WORDS]), "quad")
builder, (table, codes, x, sums) = ir.IRBuilder(function.append_basic_block()), function.args
builder.ret(dot_signed(builder, x, look_up(builder, table, codes), sums))
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
arm = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine(features="+neon,+dotprod")
print(arm.emit_assembly(binding.parse_assembly(str(module))))
"""


def test_the_block_product_compiles_to_arms_own_instructions():
    assembly = python("-c", ARM_ASSEMBLY, TOKENLOOM_CPU_FORM="neon", NUMBA_CPU_FEATURES="+neon,+dotprod")
    assert {"tbl", "sdot"} <= set(assembly.split())
