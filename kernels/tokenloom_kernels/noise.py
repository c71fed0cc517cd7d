"""The sampler's randomness: a hash of a row's key and a token id, with no state.

A stateful generator would tie a reply to the order in which tokens happened to be drawn. With a
hash, any position can be drawn at any time, in any batch, and gives the same token.
"""

import numpy as np
from numpy.typing import NDArray

# The finaliser of MurmurHash3: every input bit reaches every output bit.
MIX_A, MIX_B = 0x85EBCA6B, 0xC2B2AE35
# With 23 bits, (n + 0.5) / 2^23 is exact in fp32, so it can't round to 0 or 1.
UNIFORM_BITS = 23
# The noise lies in (-2.9, 16.7), so a token this far under the best can never win.
NOISE_SPAN = 20.0


def _mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    bits = (bits ^ (bits >> 16)) * np.uint32(MIX_A)
    bits = (bits ^ (bits >> 13)) * np.uint32(MIX_B)
    return bits ^ (bits >> np.uint32(16))


def gumbel(key: NDArray[np.int32], tokens: NDArray[np.integer]) -> NDArray[np.float32]:
    """Standard Gumbel noise for each token. The argmax of logits plus it is a draw from their softmax."""
    first, second = key.view(np.uint32)
    bits = _mix(_mix(tokens.astype(np.uint32) ^ first) + second)
    uniform = ((bits >> (32 - UNIFORM_BITS)).astype(np.float32) + 0.5) / np.float32(2**UNIFORM_BITS)
    return -np.log(-np.log(uniform))
