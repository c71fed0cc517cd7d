"""Tiny models with each family's markup, made to say what a test wants wherever the grammar lets them."""

import numpy as np
from tokenizers import AddedToken, Tokenizer

from driving import engine_of
from tiny_models import CHATML, id_count, save_tiny
from tokenloom.plan import LogitEdits

CALL = """{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}"""
TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\nTHOUGHT{{ m.content }}"
    "{% if m.tool_calls %}CALLS{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
THOUGHT = (
    "{% if m.reasoning_content and loop.revindex < 3 %}"
    "{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
)


def template(calls, key="arguments", thought="", start="", end=""):
    turns = TURNS.replace("THOUGHT", thought).replace("CALLS", calls.replace("ONE", CALL.replace("KEY", key)))
    return start + TOOLS + turns + "{{ '' }}" + end


def refuse(condition):
    return "{{ raise_exception('No.') if " + condition + " }}"


def arguments(each, between=""):
    return (
        "{% for k, v in c.function.arguments | items %}"
        + each
        + f"{{{{ '' if loop.last else '{between}' }}}}"
        + "{% endfor %}"
    )


EACH = "{% for c in m.tool_calls %}"
NAME = "{{ c.function.name }}"
# As Mistral's: only the user's messages and the assistant's words count as turns, and they must alternate.
ALTERNATION = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls"
    " and (m.role != 'system' or m != messages[0]) %}"
    + refuse("m.role != loop.cycle('user', 'assistant') or m.role == 'assistant' and not m.content")
    + "{% endfor %}"
)
GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson if v is boolean else v }}{% endif %}{% endmacro %}"
)
TEMPLATES = {
    "supplied": CHATML,
    "hermes": template(
        EACH + "{{ '\\n' if m.content or not loop.first }}<tool_call>\nONE}\n</tool_call>{% endfor %}",
        thought=THOUGHT,
        end="{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}{{ '<think>\\n' if eager }}",
    ),
    # It also drops the text beside a call, and the system prompt unless the user spoke last.
    "mistral": template(
        "[TOOL_CALLS]["
        + EACH
        + refuse("c.id | length != 9")
        + 'ONE, "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}{% endfor %}]',
        start=ALTERNATION,
    ).replace(
        "{{ m.content }}",
        "{{ m.content if not m.tool_calls and (m.role != 'system' or messages[-1].role == 'user') }}",
    ),
    "ministral": template(
        EACH
        + "[TOOL_CALLS]"
        + NAME
        + "[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
        start=ALTERNATION,
    ).replace(
        "{{ m.content }}",
        "{{ m.content if m.content is string "
        "else '[THINK]' + m.content[0].thinking + '[/THINK]' + m.content[1].text }}",
    ),
    "qwen3.5": template(
        EACH
        + "{{ '\\n' if not loop.first else '\\n\\n' if m.content }}<tool_call>\n<function="
        + NAME
        + ">\n"
        + arguments(
            "<parameter={{ k }}>\n"
            "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n"
        )
        + "</function>\n</tool_call>{% endfor %}",
        thought=THOUGHT,
        start=refuse(
            "'system' in messages[1:] | map(attribute='role')"
            " or 'user' not in messages | map(attribute='role')"
        ),
        end="{{ '<think>\\n' if eager }}",
    ),
    "glm": template(
        EACH
        + "<tool_call>"
        + NAME
        + arguments("<arg_key>{{ k }}</arg_key><arg_value>{{ v if v is string else v | tojson }}</arg_value>")
        + "</tool_call>{% endfor %}",
        thought="{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}",
    ).replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}"),
    "gemma4": template(
        EACH + "<|tool_call>call:" + NAME + "{{ value(c.function.arguments) }}<tool_call|>{% endfor %}",
        thought="{{ '<|channel>thought\\n' + m.reasoning_content + '\\n<channel|>' if m.reasoning_content }}",
        start=GEMMA_VALUE,
    ).replace(
        "{{ m.role }}",
        "{{ m.role if loop.first or loop.previtem.role != 'assistant' or m.role != 'assistant' }}",
    ),
    # It shows one call a message and no late system message, and trips over a default that is a number.
    "harmony": (
        "{% for t in tools or [] %}{{ t | tojson }}{% for p in t.function.parameters.properties.values() %}"
        "{{ 'default: ' + p.default if p.default }}{% endfor %}{% endfor %}"
        "{% for m in messages if m.role != 'system' or m == messages[0] %}<|start|>{{ m.role }}"
        "{{ '<|channel|>analysis<|message|>' + m.thinking + '<|end|><|start|>assistant' if m.thinking }}"
        "{% if m.tool_calls %}{% set c = m.tool_calls[0] %} to=functions."
        + NAME
        + "<|channel|>commentary json<|message|>{{ c.function.arguments | tojson }}<|im_end|>"
        "{% else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"
    ),
    "granite3": template("", start="{{ 'Call with <|tool_call|> followed by a JSON list.' if tools }}"),
    "gemma2": ALTERNATION + refuse("messages[0].role == 'system'") + CHATML,
    "llama3": template(
        "{{ raise_exception('one') if m.tool_calls[1] }}" + EACH + "ONE}{% endfor %}", "parameters"
    ),
}
TAGS = {
    "hermes": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    "mistral": ["[TOOL_CALLS]"],
    "llama3": ["<|python_tag|>"],
    "ministral": ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
    "qwen3.5": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    "glm": [
        "<tool_call>",
        "</tool_call>",
        "<think>",
        "</think>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    ],
    "gemma4": ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    "harmony": ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"],
    "granite3": ["<|tool_call|>"],
}


def added_tags(name):
    tags = TAGS.get(name, [])
    return [AddedToken(tag, special="<think>" not in tags, normalized=False) for tag in tags]


def save_family(name, folder):
    save_tiny("llama", folder, vocab_size=336, max_position_embeddings=4096)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(added_tags(name))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    return folder


class Script:
    """Lifts every token that goes on with `text`, the longest most. After a cut thought it skips ahead."""

    def __init__(self, service):
        self.text, self._tokenizer = "", service.prompts.tokenizer
        self._spelt = {}
        for token in range(id_count(self._tokenizer)):
            self._spelt.setdefault(self._tokenizer.piece(token), []).append(token)
        sampler = engine_of(service).sampler
        self._row, sampler.row = sampler.row, self._lifted_row

    def _lifted_row(self, sequence, guessed):
        request, tokens = sequence.request, sequence.tokens
        piece, text = self._tokenizer.piece, self.text.encode()
        said = b"".join(map(piece, [*tokens[len(request.prompt) :], *guessed]))
        if b"</think>" in said:
            said, text = said.partition(b"</think>")[2], text.partition(b"</think>")[2]
        rest = text[len(said) :] + b"<|im_end|>" if text.startswith(said) else b""
        fitting = [token for end in range(len(rest) + 1) for token in self._spelt.get(rest[:end], ())]
        lifts = [1000.0 * len(piece(token)) for token in fitting]
        edits = LogitEdits(np.array(fitting, np.int32), np.ones(len(fitting), np.float32), np.float32(lifts))
        return self._row(sequence, guessed)._replace(edits=edits)
