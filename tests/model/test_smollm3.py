"""SmolLM3-3B as released. Its weights are 6 GB, so only `make test-large` loads them."""

import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from scripted import Script
from serving import CHAT, TEXT, function, serve, serve_here, tokenloom, user
from tiny_models import save_tiny
from tokenloom.options import Options
from tokenloom.service.service import Service

pytestmark = pytest.mark.slow

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
SMALL_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
SMALL_FILES += ["generation_config.json", "chat_template.jinja"]
THOUGHT, ANSWER = "Seven sixes are 42.", "It is 42"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its own tokenizer and template, with tiny random weights."""
    folder = tmp_path_factory.mktemp("smollm3")
    save_tiny("smollm3", folder, vocab_size=128256, max_position_embeddings=1024, eos_token_id=128012)
    for name in SMALL_FILES:
        shutil.copyfile(hf_hub_download(SMOLLM3, name), folder / name)
    return folder


@pytest.fixture(scope="module")
def scripted(folder):
    service = Service(folder, Options(device="cpu"))
    with serve_here(service) as running:
        running.script = Script(service)
        yield running
    service.close()


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}])
def test_its_chats_tokenise_as_transformers_does(folder, scripted, options):
    messages = [
        {"role": "system", "content": "Be brief."},
        *user("Hi"),
        {"role": "assistant", "content": "Hello"},
    ]
    messages += user("naïve 🦊 12345")
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, **options
    )
    assert (
        scripted.ok("/tokenize", messages=messages, chat_template_kwargs=options)["tokens"]
        == theirs["input_ids"]
    )


def test_its_reasoning_comes_apart_from_its_answer_over_http_and_in_the_terminal(scripted):
    scripted.script.text = f"<think>\n{THOUGHT}\n</think>\n{ANSWER}"
    message = scripted.ok(CHAT, messages=user("7 x 6?"), max_tokens=40)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (f"\n{THOUGHT}\n", ANSWER)
    done = tokenloom("chat", "--url", scripted.url, "--max-tokens", 40, input="7 x 6?\n")
    assert (done.stdout.split("> ")[1], THOUGHT in done.stderr) == (f"{ANSWER}\n", True)


@pytest.mark.parametrize("thought", ["I will look.", "\nI will look.\n", "\n\n"])
def test_its_call_is_replayed_whichever_way_it_spaces_its_thought(scripted, thought):
    call = '<tool_call>\n{"name": "look", "arguments": {"page": 7}}\n</tool_call>'
    scripted.script.text = f"<think>{thought}</think>\n{call}"
    ask = {"tools": [function("look", {"page": {"type": "integer"}})], "max_tokens": 40}
    first = scripted.ok(CHAT, messages=user("Go."), **ask)
    history = [*user("Go."), first["choices"][0]["message"], {"role": "tool", "content": "Blank."}]
    prompt = scripted.ok("/detokenize", **scripted.ok("/tokenize", messages=history, **ask))["prompt"]
    assert f"assistant\n{scripted.script.text}<|im_end|>\n<|im_start|>user\nBlank." in prompt


@pytest.mark.large
@torch.no_grad()
def test_the_real_weights_reason_then_answer_and_score_as_transformers_does():
    question = user("What is 17 + 25? Answer with the number alone.")
    with serve(SMOLLM3, "--max-context", 2048, "--kv-cache-tokens", 2048, "--device", "cpu") as server:
        server.http.timeout = 1200
        message = server.ok(CHAT, messages=question, temperature=0, thinking_budget=96, max_tokens=300)
        message = message["choices"][0]["message"]
        assert "17" in message["reasoning_content"] and "42" in message["content"]
        assert "think>" not in message["reasoning_content"] + message["content"]
        tokens = server.ok("/tokenize", messages=question)["tokens"]
        tokens += server.ok("/tokenize", prompt=f"<think>{message['reasoning_content']}")["tokens"]

    def ours(dtype):
        with serve(SMOLLM3, "--dtype", dtype, "--kv-cache-tokens", 512, "--device", "cpu") as server:
            server.http.timeout = 1200
            reply = server.ok(TEXT, prompt=tokens, echo=True, logprobs=0, max_tokens=0)
        return torch.tensor(reply["choices"][0]["logprobs"]["token_logprobs"][1:])

    def theirs(dtype):
        logits = AutoModelForCausalLM.from_pretrained(SMOLLM3, dtype=dtype)(torch.tensor([tokens])).logits
        return logits[0].float().log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]

    truth = theirs(torch.float32)
    errors = [(found - truth).abs() for found in (ours("fp32"), ours("bf16"), theirs(torch.bfloat16))]
    print(
        f"\n{len(tokens)} tokens. Errors, mean and largest:",
        [(float(e.mean()), float(e.max())) for e in errors],
    )
    assert errors[0].max() < 1e-3
    assert errors[1].mean() <= errors[2].mean()
