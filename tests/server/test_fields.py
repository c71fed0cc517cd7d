"""Other servers' fields, message parts, log-probabilities and filling in the middle, on tiny models."""

import base64
import json
from contextlib import closing

import pytest
from tokenizers import Tokenizer, processors

from scripted import save_family
from serving import CHAT, TEXT, function, serve_here, user
from tokenloom import RequestError, SamplingParams
from tokenloom.decoding.penalties import Listed, Penalties
from tokenloom.options import Options
from tokenloom.protocols.anthropic import MessagesRequest
from tokenloom.protocols.chat import ChatRequest
from tokenloom.protocols.responses.request import ResponsesRequest, read_turn
from tokenloom.protocols.responses.store import ResponseStore
from tokenloom.request import Request
from tokenloom.service.service import Service
from tokenloom.text.prompt.messages import read_messages
from tokenloom.text.prompt.parts import NOT_TEXT

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
CALLED = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Seen."}
DIGIT = {"type": "integer", "minimum": 7, "maximum": 7}


@pytest.fixture
def model(family):
    return family("hermes")


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """It has a start token and fill-in-the-middle tokens, and says what it likes."""
    folder = save_family("supplied", tmp_path_factory.mktemp("coder"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<go>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    start = ("<go>", tokenizer.token_to_id("<go>"))
    tokenizer.post_processor = processors.TemplateProcessing("<go> $A", special_tokens=[start])
    tokenizer.save(str(folder / "tokenizer.json"))
    with closing(Service(folder, Options(device="cpu"))) as service, serve_here(service) as running:
        running.service, running.id_of = service, tokenizer.token_to_id
        yield running


def answer(model, says, **more):
    model.script.text = says
    return model.ok(CHAT, **{"messages": user("Go."), "max_tokens": 200, "seed": 1} | more)["choices"][0]


def written(coder, **more):
    ask = {"prompt": "ab ab ab", "max_tokens": 40, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    return coder.ok(TEXT, **ask | more)["choices"][0]["logprobs"]["tokens"]


def test_repeat_penalty_is_the_repetition_penalty_and_repeat_last_n_bounds_what_it_sees(coder):
    plain, penalised = written(coder), written(coder, repeat_penalty=50)
    assert plain != penalised == written(coder, repetition_penalty=50)
    assert written(coder, repeat_penalty=50, repeat_last_n=0) == plain
    assert written(coder, repeat_penalty=50, repeat_last_n=99) == penalised


@pytest.mark.parametrize("window", range(9))
def test_the_penalties_window_covers_the_latest_of_prompt_reply_and_guesses(window):
    params = SamplingParams(repetition_penalty=2, frequency_penalty=1, repeat_last_n=window)
    prompt, reply, guessed = [1, 2, 3], [3, 4, 4], (5, 4)
    request = Request(prompt=prompt, params=params, max_tokens=9)
    tokens, divisors, shifts = Penalties(request, Listed(request)).edits(prompt + reply, guessed)
    seen = [*prompt, *reply, *guessed][::-1][:window]
    assert {token for token, divisor in zip(tokens, divisors, strict=True) if divisor == 2} == set(seen)
    assert list(shifts) == [-seen[:5].count(token) for token in tokens]


def test_a_seed_of_minus_one_is_random(coder):
    assert written(coder, temperature=5, seed=-1) != written(coder, temperature=5, seed=-1)


@pytest.mark.parametrize("path", [CHAT, TEXT])
@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_a_cap_of_zero_says_nothing_and_one_of_minus_one_is_none(model, path, field):
    model.script.text = "z" * 30
    for cap, made, reason in ((0, 0, "length"), (20, 20, "length"), (-1, 31, "stop")):
        reply = model.ok(path, messages=user("Go."), prompt="Go.", **{field: cap})
        assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (made, reason)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"guided_json": DIGIT}, "7"),
        ({"guided_json": json.dumps(DIGIT), "response_format": {"type": "json_object"}}, "7"),
        ({"json_schema": DIGIT}, "7"),
        ({"response_format": {"type": "json_object", "schema": DIGIT}}, "7"),
        ({"structured_outputs": {"json": DIGIT, "regex": None, "disable_any_whitespace": True}}, "7"),
        ({"structured_outputs": {"regex": "q{3}"}}, "qqq"),
        ({"structured_outputs": {"choice": ["no", "yes"]}}, "yes"),
        ({"guided_choice": ["a.b (c)|/é\n\\"]}, "a.b (c)|/é\n\\"),
    ],
)
def test_an_answers_form_is_obeyed_in_every_servers_spelling(model, fields, said):
    assert answer(model, "yes", **fields)["message"]["content"] == said


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"typical_p": 0.9}, "typical_p"),
        ({"mirostat": 2}, "mirostat"),
        ({"samplers": ["temperature", "top_k"]}, "samplers"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"verbosity": "none"}, "verbosity"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ({"reasoning_format": "none"}, "reasoning_format"),
        ({"repeat_penalty": -1}, "repeat_penalty"),
        ({"n_predict": -5}, "n_predict"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "guided_choice"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"choice": [1]}}, "structured_outputs.choice"),
    ],
)
def test_a_field_that_is_not_obeyed_is_refused_by_name(model, fields, named):
    error = model.refusal(CHAT, messages=user("Go."), **fields)
    assert error["param"] == named
    assert named in error["message"]


def test_neutral_values_change_nothing(model):
    neutral = {
        "typical_p": 1.0,
        "mirostat": 0,
        "mirostat_tau": 5,
        "top_n_sigma": -1,
        "samplers": [
            "penalties",
            "dry",
            "top_n_sigma",
            "top_k",
            "typ_p",
            "top_p",
            "min_p",
            "xtc",
            "temperature",
        ],
        "prompt_logprobs": False,
        "lora": [],
        "echo": False,
    }
    neutral |= {"json_schema": {}, "verbosity": "medium", "thinking_budget_tokens": -1, "n_keep": 4}
    assert answer(model, "Hi", **neutral) == answer(model, "Hi")


@pytest.mark.parametrize(
    ("fields", "budget", "options"),
    [
        ({"reasoning_effort": "xhigh"}, None, {"enable_thinking": True, "reasoning_effort": "high"}),
        ({"reasoning": {"effort": "low"}}, 1024, {"enable_thinking": True, "reasoning_effort": "low"}),
        ({"thinking_token_budget": 9}, 9, {"enable_thinking": True}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, 9, {"enable_thinking": True}),
        ({"thinking": {"type": "disabled"}}, 0, {"enable_thinking": False}),
        ({"thinking": {"type": "adaptive"}}, None, {"enable_thinking": True}),
        ({"thinking": False}, 0, {"enable_thinking": False}),
        ({"enable_thinking": False}, 0, {"enable_thinking": False}),
        ({"enable_thinking": True}, None, {"enable_thinking": True}),
    ],
)
def test_how_much_to_think_reaches_the_grammar_and_the_template_on_every_route(
    model, fields, budget, options
):
    turn = read_turn(ResponsesRequest(input="Go.", **fields), "", ResponseStore(None), model.service.prompts)
    for body in (turn, *(kind(messages=user("Go."), **fields) for kind in (ChatRequest, MessagesRequest))):
        spec = body.job_spec()
        assert (spec.rules.thinking_budget, spec.prompts[0].template_options) == (budget, options)


@pytest.mark.parametrize("path", [TEXT, CHAT, "/v1/responses", "/v1/messages"])
def test_every_route_takes_the_other_routes_names_for_a_cap_and_for_stop_strings(model, path):
    def tokens(**fields):
        usage = model.ok(path, prompt="Go." * (path == TEXT), input="Go.", messages=user("Go."), **fields)[
            "usage"
        ]
        return usage.get("completion_tokens", usage.get("output_tokens"))

    model.script.text = "123456789"
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"):
        assert tokens(**{name: 2}) == 2
    assert tokens(max_tokens=5, n_predict=0) == 0
    assert tokens(max_tokens=2, max_completion_tokens=3) == 3
    assert tokens(stop_sequences=["4"]) == tokens(stop="4") == 4


def test_verbosity_is_put_to_the_model_and_reasoning_can_be_left_out(model):
    tokens = model.ok("/tokenize", messages=user("Go."), verbosity="low")["tokens"]
    assert "brief" in model.ok("/detokenize", tokens=tokens)["prompt"]
    message = answer(model, "<think>\nHm\n</think>\n\nHi", include_reasoning=False)["message"]
    assert (message["content"], message.get("reasoning_content")) == ("Hi", None)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({}, "a\nbz"),
        ({"stop": "<|im_start|>"}, "a\n"),
        ({"stop": "\n<|im_start|>b"}, "a"),
        ({"stop": "<|im_start|>c"}, "a\nbz"),
        ({"stop": "<|im_start|>", "include_stop_str_in_output": True}, "a\n<|im_start|>"),
        ({"skip_special_tokens": False}, "a\n<|im_start|>bz"),
    ],
)
def test_a_control_token_can_be_part_of_a_stop_string_and_never_leaks(model, fields, said):
    model.script.text = "a\n<|im_start|>bz"
    assert "".join(chunk["choices"][0]["text"] for chunk in model.chunks(TEXT, prompt="Go", **fields)) == said


def test_a_stop_token_ends_the_reply_without_its_text(model):
    (token,) = model.ok("/tokenize", prompt="z")["tokens"]
    choice = answer(model, "a zoo", stop_token_ids=[token], ignore_eos=True)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("a ", "stop")


@pytest.mark.parametrize(
    ("says", "fields", "content"),
    [
        ("é🦉 the end", {}, "é🦉 the end"),
        ("é🦉", {"max_tokens": 4}, "é\ufffd"),
        ("on the sea", {"stop": "he s"}, "on t"),
        ("on the sea", {"stop": "he x"}, "on the sea"),
        ("a<|im_start|>b", {}, "ab"),
        ("<think>\n<b> the\n</think>\n\n<b> the", {}, "<b> the"),
        (
            'Ok\n<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>',
            {"tools": [function("look", {})]},
            "Ok",
        ),
    ],
)
def test_chat_logprobs_spell_exactly_the_content_streamed_or_not(model, says, fields, content):
    choice = answer(model, says, logprobs=True, **fields)
    scored = choice["logprobs"]["content"]
    spelt = b"".join(bytes(token["bytes"]) for token in scored)
    assert spelt.decode(errors="replace") == choice["message"]["content"] == content
    chunks = model.chunks(CHAT, messages=user("Go."), logprobs=True, **fields)
    assert [token for chunk in chunks for token in chunk["choices"][0]["logprobs"]["content"]] == scored


def test_an_answer_that_repeats_its_thought_gets_its_own_logprobs(model):
    says = "<think>\n<z\n</think>\n\n<z"
    scored = answer(model, says, logprobs=True)["logprobs"]["content"]
    prompt = model.ok("/tokenize", messages=user("Go."))["tokens"]
    every = model.ok(TEXT, prompt=prompt, logprobs=0, max_tokens=50)["choices"][0]["logprobs"]
    assert [token["logprob"] for token in scored] == every["token_logprobs"][-3:-1]


def test_echo_leaves_out_the_start_tokens_text_but_scores_every_token(coder):
    reply = coder.ok(TEXT, prompt="xyz", echo=True, logprobs=0, max_tokens=0)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("xyz", ["", "x", "y", "z"])
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2]
    both = coder.ok(TEXT, prompt=["<go>x", "y"], n=2, echo=True, max_tokens=0)["choices"]
    assert [choice["text"] for choice in both] == ["<go>x", "<go>x", "y", "y"]
    assert coder.ok(TEXT, prompt="xyz", add_special_tokens=False)["usage"]["prompt_tokens"] == 3


def test_a_suffix_is_shown_before_the_gap_and_any_special_token_ends_the_gap(coder):
    arranged = "<fim_prefix>x<fim_suffix>y<fim_middle>"
    assert (
        written(coder, prompt="x", suffix="y")
        == written(coder, prompt=arranged)
        != written(coder, prompt="x")
    )
    quoting = coder.ok(TEXT, prompt="x", suffix="<fim_middle>", max_tokens=0)
    assert quoting["usage"]["prompt_tokens"] > 6
    ended = coder.ok(TEXT, prompt="", suffix="y", logit_bias={coder.id_of("<fim_prefix>"): 100})
    assert (ended["choices"][0]["finish_reason"], ended["usage"]["completion_tokens"]) == ("stop", 1)
    assert coder.refusal(TEXT, prompt="x", suffix="y", echo=True)["param"] == "echo"


def anthropic_result(content):
    result = {"type": "tool_result", "tool_use_id": "1", "content": content}
    return MessagesRequest(messages=user([result])).conversation().messages[0].text


def file_of(content, header="data:application/octet-stream;base64,"):
    return {"type": "file", "file": {"file_data": header + base64.b64encode(content).decode()}}


@pytest.mark.parametrize(
    "part",
    [
        file_of("Tide é".encode()),
        file_of("Tide é".encode(), header=""),
        {"type": "input_file", "file_data": "data:text/plain,Tide%20é"},
        {"type": "document", "source": {"type": "text", "data": "Tide é"}},
        {"type": "tool_result", "content": [{"type": "text", "text": "Tide é"}]},
        {"type": "resource", "resource": {"uri": "a", "text": "Tide é"}},
        {"type": "yet_unknown", "text": "Tide é"},
        {"type": "output_audio", "transcript": "Tide é"},
        {"type": "document", "source": {"type": "base64", "data": "VGlkZSDDqQ=="}},
    ],
)
def test_a_part_that_holds_text_is_read_whatever_its_type_and_the_route(part):
    assert read_messages(user([part]))[0].text == "Tide é"
    assert anthropic_result([part]) == "Tide é"


def test_thinking_parts_refusals_and_names_are_read():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    content = [thought, {"type": "redacted_thinking", "data": "x"}]
    (message,) = read_messages([{"role": "assistant", "name": "ann", "content": content, "refusal": "No."}])
    assert (message.reasoning, message.text, message.name) == ("Hm.", "No.", "ann")


@pytest.mark.parametrize(
    "messages",
    [
        [CALLED, RESULT | {"content": [IMAGE]}],
        [CALLED, RESULT, *user(["Attached media from tool result:", IMAGE])],
        [CALLED, RESULT, {"role": "assistant"}, *user(["Attached image(s) from tool result:", IMAGE])],
        [*user([IMAGE]), *user("Never mind.")],
    ],
)
def test_an_image_that_cannot_be_taken_back_becomes_a_note(messages):
    assert sum(NOT_TEXT in message.text for message in read_messages(messages)) == 1


@pytest.mark.parametrize("part", [IMAGE | {"text": ""}, file_of(b"%PDF-1.4"), file_of(b"\x89PNG")])
def test_an_image_or_file_that_the_user_just_sent_is_refused(part):
    with pytest.raises(RequestError, match=rf"messages\[3\].content\[1\] has type '{part['type']}'"):
        read_messages([CALLED, RESULT, {"role": "assistant", "content": "Done."}, *user(["And this?", part])])


def test_data_in_a_result_is_shown_as_json():
    assert read_messages([RESULT | {"content": {"tide": "é"}}])[0].text == '{"tide": "é"}'
    typed = {"type": "json", "json": {"tide": 6}}
    assert (
        read_messages([RESULT | {"content": [typed]}])[0].text
        == anthropic_result([typed])
        == json.dumps(typed)
    )


def test_what_the_model_cannot_have_written_leaves_no_note_in_its_turn():
    content = [{"type": "server_tool_use", "name": "web_search"}, IMAGE, "At six."]
    assert read_messages([{"role": "assistant", "content": content}, *user("Sure?")])[0].text == "At six."
