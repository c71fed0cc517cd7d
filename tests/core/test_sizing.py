import pytest

from tokenloom import LoadError
from tokenloom.core.sizing import check_weights_fit, choose_sizes
from tokenloom.options import Options
from tokenloom_weights.checkpoint import open_checkpoint

BLOCK_BYTES = 1_000_000


@pytest.fixture
def sizes(tiny):
    spec = open_checkpoint(tiny("llama")).spec
    return lambda spare_blocks, **options: choose_sizes(
        spec, Options(**options), False, BLOCK_BYTES, spare_blocks * BLOCK_BYTES
    )


def test_the_context_defaults_to_the_most_that_fits(sizes):
    assert sizes(1000).context == 256
    assert sizes(8).context == 128
    assert sizes(1000, kv_cache_tokens=64).context == 64


def test_a_context_that_was_asked_for_may_take_more_than_the_usual_share(sizes):
    assert sizes(8, max_context=256).blocks == 8


@pytest.mark.parametrize(
    ("spare", "options", "words"),
    [
        (1000, {"max_context": 257}, "limit is 256"),
        (1000, {"max_context": 256, "kv_cache_tokens": 64}, "doesn't fit in --kv-cache-tokens"),
        (7, {"max_context": 256}, "Lower --kv-cache-tokens or --max-context"),
        (10, {"kv_cache_tokens": 10**9}, "Lower --kv-cache-tokens"),
        (0, {}, "smaller model"),
        (1000, {"threads": 0}, "--threads must be a whole number"),
        (1000, {"dtype": "int4"}, "--dtype must be one of auto, bf16"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cure(sizes, spare, options, words):
    with pytest.raises(LoadError, match=words):
        sizes(spare, **options)


def test_weights_that_do_not_fit_are_refused_before_they_are_read():
    with pytest.raises(LoadError, match=r"need 16.00 GB of memory, and 8.00 GB is free"):
        check_weights_fit(16 * 10**9, 8 * 10**9, cuda=False)
