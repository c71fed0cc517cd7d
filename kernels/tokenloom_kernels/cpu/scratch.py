"""Each thread's own memory, in 32-bit words. An operation may use the free part as it likes."""

from tokenloom_kernels.operands import BLOCK_SIZE

FREE = 2**16
ZEROS = FREE  # [BLOCK_SIZE], which nobody writes to
OWN_WORDS, OWN_WORDS_LENGTH = ZEROS + BLOCK_SIZE, 12  # a product's arguments as one task has changed them
SCRATCH_FLOATS = OWN_WORDS + 2 * OWN_WORDS_LENGTH
