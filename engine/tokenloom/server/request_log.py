"""One log line for each request. It holds counts and reasons, and never a prompt, a reply or a key."""

import logging

from tokenloom.cache.misses import IN_WORDS
from tokenloom.text.reply.events import Finish, PrefixCache, prefix_cache_of, timings_of, usage_of

log = logging.getLogger("tokenloom.requests")


def in_words(cache: PrefixCache) -> str:
    text = f"{cache.cached_tokens} cached, {cache.computed_tokens} computed"
    if cache.miss_reason:
        text += f", because {IN_WORDS[cache.miss_reason]}"
    if place := cache.diverged_at:
        text += f" at token {place.token}" + f" in message {place.message}" * (place.message is not None)
    return text + f" [{cache.miss_reason}]" * bool(cache.miss_reason)


def log_request(name: str, finishes: list[Finish]) -> None:
    usage, timings = usage_of(finishes), timings_of(finishes)
    log.info(
        "%s %s: %d prompt tokens (%s), %d generated, first after %.0f ms%s",
        name,
        "/".join(sorted({finish.reason for finish in finishes})),
        usage.prompt_tokens,
        in_words(prefix_cache_of(finishes)),
        usage.completion_tokens,
        timings.ttft_ms,
        f", then {timings.decode_tok_s:.1f} a second" if timings.decode_tok_s else "",
    )


def log_answer(name: str, method: str, path: str, status: int) -> None:
    """For a request that the engine had no part in. Good GETs are left out: they are polled."""
    if method != "GET" or status >= 400:
        log.info("%s %s %a: %d", name, method, path[:60], status)
