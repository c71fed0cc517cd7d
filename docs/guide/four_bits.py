"""Chapter 7. Keep each weight as a code of 4 bits, with one scale for each small group."""

import numpy as np
from gpt2 import WEIGHTS, show
from kv_cache import generate

GROUP = 32
MATRICES = [name for name in WEIGHTS if ".c_" in name and name.endswith(".weight")]  # four in each layer


def pack(matrix):
    """Gives a scale and GROUP / 2 bytes for each group of weights that go to one output."""
    groups = matrix.T.reshape(-1, GROUP)
    largest = np.take_along_axis(groups, abs(groups).argmax(axis=1, keepdims=True), axis=1)
    scales = largest / -8  # the codes 0 to 15 stand for -8 to 7 times the scale
    codes = (groups * (1 / scales) + 8.5).clip(0, 15).astype(np.uint8)  # the half rounds to the nearest
    low, high = np.split(codes, 2, axis=1)
    return scales.astype(np.float16), low | high << 4  # two codes share a byte


def unpack(scales, pairs, inputs):
    codes = np.hstack([pairs & 15, pairs >> 4])
    return ((codes.astype(np.float32) - 8) * scales).reshape(-1, inputs).T


def round_the_model():
    before, after, errors = 0, 0, []
    for name in MATRICES:
        matrix = WEIGHTS[name]
        scales, pairs = pack(matrix)
        # NumPy can't multiply by codes, so they become floats again. The engine keeps only the codes.
        WEIGHTS[name] = unpack(scales, pairs, len(matrix))
        before, after = before + matrix.nbytes, after + scales.nbytes + pairs.nbytes
        errors.append(np.linalg.norm(WEIGHTS[name] - matrix) / np.linalg.norm(matrix))
    print(f"Some weights: {matrix[:6, 0].round(3)}")
    print(f"Rounded:      {WEIGHTS[name][:6, 0].round(3)}")
    print(f"{before / 1e6:.0f} MB became {after / 1e6:.0f} MB, with an error of {np.mean(errors):.0%}.")


if __name__ == "__main__":
    show(generate)
    round_the_model()
    show(generate)
