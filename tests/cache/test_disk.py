"""The disk tier under a real engine: the same bits after a restart, whatever happened to the files."""

import errno
import os
import shutil
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driving import engine_of, random_tokens
from serving import TEXT, eventually, serve, serve_here, together
from tokenloom import LLM, LoadError, SamplingParams
from tokenloom.cache import disk, files
from tokenloom.cache.prefix import Entry

PROMPT = random_tokens(100, seed=1)
PARAMS = SamplingParams(max_tokens=6, temperature=0.9, seed=3, logprobs=3, ignore_eos=True)


@pytest.fixture
def start(tiny, tmp_path):
    return lambda name="llama", **options: LLM(
        tiny(name), **{"device": "cpu", "cache_dir": tmp_path} | options
    )


def ask(llm, prompt=PROMPT):
    reply = llm.generate(prompt, PARAMS)
    return reply.choices[0].tokens, reply.usage.cached_tokens


def once(start, prompt=PROMPT, **options):
    with start(**options) as llm:
        return ask(llm, prompt)


def stored(folder):
    return sorted(Path(folder).glob("*/*.kv"), key=os.path.getmtime, reverse=True)  # first block first


def test_a_reply_has_the_same_bits_cold_from_memory_and_from_disk(start, tmp_path):
    with start() as llm:
        (cold, none), warm = ask(llm), ask(llm)
    assert (none, warm, once(start)) == (0, (cold, 99), (cold, 99))
    branch = [*PROMPT[:45], 5, 6]
    assert once(start, branch) == (once(start, branch, cache_dir=None)[0], 45)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o600, 0o700}


def test_evicted_blocks_come_back_from_disk(start):
    with start(kv_cache_tokens=128) as llm:
        cold, _ = ask(llm)
        ask(llm, random_tokens(110, seed=2))
        assert ask(llm) == (cold, 99)


@pytest.mark.parametrize("other", [{"dtype": "bf16"}, {"name": "gpt2"}, {"kernels": "reference"}])
def test_other_numbers_find_nothing_and_spoil_nothing(start, other):
    once(start)
    assert (once(start, **other)[1], once(start)[1]) == (0, 99)


def flip(place):
    return lambda data: data[:place] + bytes([data[place] ^ 1]) + data[place:][1:]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data + b"x", *map(flip, (4, 20, 41, 45, 60, -1))],
)
def test_a_damaged_file_costs_a_miss_and_a_warning_and_is_mended(start, tmp_path, caplog, damage):
    cold, _ = once(start)
    second = stored(tmp_path)[1]
    second.write_bytes(damage(second.read_bytes()))
    assert once(start) == (cold, 32)
    assert "disk cache can't be read" in caplog.text
    assert once(start) == (cold, 99)


ENTRY, DATA = Entry((7, 8, 9), -1, b"p" * 32, None, b"s" * 32), bytes(range(40))
VERSION_1 = b"TLKV\x01\0\0\0" + b"p" * 32 + bytes.fromhex("030000000be24f6b070000000800000009000000") + DATA


def test_version_1_files_open(tmp_path):
    key = "8dcc5a47140a803965ce655a29755a882a032c15ca4f69ad5e984fe72a434372"
    path, block = tmp_path / f"{ENTRY.scope.hex()}-{key}.kv", bytearray(40)
    path.write_bytes(VERSION_1)
    assert (files.read(path, memoryview(block)), block) == (ENTRY, DATA)


@settings(max_examples=500)
@given(st.integers(0, len(VERSION_1)), st.integers(0, 9), st.binary(max_size=9))
def test_no_changed_file_is_accepted(tmp_path, at, removed, added):
    path, changed = tmp_path / files.name_of(ENTRY), VERSION_1[:at] + added + VERSION_1[at + removed :]
    path.write_bytes(changed)
    if changed != VERSION_1:
        with pytest.raises(files.DamagedError):
            files.read(path, memoryview(bytearray(40)))


def test_a_full_disk_costs_a_warning(start, tmp_path, caplog, monkeypatch):
    def fill_up(*arguments, write=files.write_part):
        write(*arguments)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files, "write_part", fill_up)
    assert once(start) == once(start, cache_dir=None)
    assert caplog.text.count("No space left") == 1
    assert not list(tmp_path.glob(f"{files.FOLDER}/*"))


def test_a_second_server_does_without_the_folder_until_the_first_stops(start, caplog):
    # Models of one process share a folder only under the same limit, so these two stand for two processes.
    with start() as first, start(cache_dir_size="5GB") as second:
        cold, _ = ask(first)
        assert "Another server is using" in caplog.text
        assert ask(second, [*PROMPT[:40], 5])[1] == 0
        first.close()
        eventually(lambda: engine_of(second._service).scheduler.cache.disk._owned)
        assert ask(second) == (cold, 99)


def test_the_size_limit_drops_tails_and_no_file_but_its_own(start, tmp_path):
    once(start)
    theirs = [tmp_path / "notes.kv", tmp_path / files.FOLDER / "notes.part"]
    for path in theirs:
        path.write_text("mine")
    limit = 2 * stored(tmp_path)[0].stat().st_size
    assert once(start, cache_dir_size=str(limit))[1] == 64
    assert sum(path.stat().st_size for path in stored(tmp_path)) == limit
    assert [path.read_text() for path in theirs] == ["mine"] * 2


def test_the_time_limit_reaches_the_disk_with_no_request_and_across_a_restart(start, tmp_path):
    with start(cache_ttl=1) as llm:
        ask(llm)
        eventually(lambda: stored(tmp_path))
        eventually(lambda: not stored(tmp_path))
        assert llm.generate(PROMPT, PARAMS).prefix_cache.miss_reason == "expired"
    for path in stored(tmp_path):
        os.utime(path, (time.time() - 100,) * 2)
    assert once(start, cache_ttl=50)[1] == 0


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"cache_dir": __file__}, "--cache-dir"),
        ({"cache_dir_size": "10"}, "10GB"),
        ({"cache_ttl": 0}, "--cache-ttl"),
    ],
)
def test_a_bad_option_is_named(start, options, named):
    with pytest.raises(LoadError, match=named):
        start(**options)


@pytest.mark.slow
def test_a_server_killed_while_it_writes_leaves_only_right_blocks(tiny, start, tmp_path):
    prompts = [random_tokens(200, seed) for seed in range(60)]
    with serve(tiny("llama"), "--cache-dir", tmp_path, "--device", "cpu") as server:

        def load():
            with suppress(httpx.HTTPError):
                server.post(TEXT, prompt=prompts, max_tokens=1)

        def kill():
            while len(list(tmp_path.glob("*/*.kv"))) < 30:
                assert server.process.poll() is None
            server.process.kill()

        together(load, kill)
    with start() as warm, start(cache_dir=None) as cold:
        replies = [ask(warm, prompt) for prompt in prompts]
        assert [tokens for tokens, _ in replies] == [ask(cold, prompt)[0] for prompt in prompts]
    assert sum(cached for _, cached in replies) >= 25 * 32
    assert not list(tmp_path.glob("*/*.part"))


def test_a_folder_removed_under_the_server_is_made_again(start, tmp_path):
    with start() as llm:
        ask(llm, random_tokens(40, seed=2))
        eventually(lambda: len(stored(tmp_path)) == 2)
        shutil.rmtree(tmp_path)
        eventually(lambda: tmp_path.exists() and ask(llm) and len(stored(tmp_path)) == 4)
    assert once(start)[1] == 99


@pytest.mark.parametrize("removed", ["the folder", "its files"])
def test_a_cache_cleared_under_steady_traffic_is_filled_again(start, tmp_path, monkeypatch, removed):
    monkeypatch.setattr(disk, "SWEEP_SECONDS", 600)  # so that the writer never has an idle moment
    with start() as llm:
        ask(llm)
        eventually(lambda: len(stored(tmp_path)) == 4)
        if removed == "the folder":
            shutil.rmtree(tmp_path)
        for path in stored(tmp_path):
            path.unlink()
        ask(llm)
    assert once(start)[1] == 99


def test_erasing_on_a_read_only_disk_names_the_cause_and_still_erases_the_memory(tiny, tmp_path, monkeypatch):
    def refuse(path, missing_ok=False):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    with LLM(tiny("llama"), device="cpu", cache_dir=tmp_path) as llm, serve_here(llm._service) as server:
        ask(llm)
        eventually(lambda: len(stored(tmp_path)) == 4)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "unlink", refuse)
            refusal = server.http.delete("/v1/cache")
        assert refusal.status_code == 503
        assert "(Read-only file system). Make the server's --cache-dir writable" in refusal.text
        assert (server.http.delete("/v1/cache").json()["memory_blocks"], stored(tmp_path)) == (0, [])


def test_models_of_one_process_share_a_folder_and_the_last_closes_it(start, caplog):
    def writers():
        return [thread.name for thread in threading.enumerate()].count("tokenloom-disk")

    before, later = writers(), random_tokens(100, seed=2)
    with start("gpt2") as gpt2:
        with start() as llama:
            replies = ask(llama)[0], ask(gpt2)[0]
        ask(gpt2, later)
        assert once(start) == (replies[0], 99)
    assert (writers(), caplog.text) == (before, "")
    assert (once(start, name="gpt2"), once(start, later, name="gpt2")[1]) == ((replies[1], 99), 99)
