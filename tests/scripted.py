"""Tiny models with each family's markup, made to say what a test wants wherever the grammar lets them."""

import numpy as np
from tokenizers import AddedToken, Tokenizer

from driving import engine_of
from tiny_models import CHATML, save_tiny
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


EACH = "{% for c in m.tool_calls %}"
TEMPLATES = {
    "supplied": CHATML,
    "hermes": template(
        EACH + "{{ '\\n' if m.content or not loop.first }}<tool_call>\nONE}\n</tool_call>{% endfor %}",
        thought=THOUGHT,
        end="{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}{{ '<think>\\n' if eager }}",
    ),
    "mistral": template(
        "[TOOL_CALLS]["
        + EACH
        + '{{ raise_exception(\'id\') if c.id | length != 9 }}ONE, "id": "{{ c.id }}"}{% endfor %}]',
        start="{{ raise_exception('alternate') if messages[1] and messages[1].role == messages[0].role }}",
    ),
    "llama3": template(
        "{{ raise_exception('one') if m.tool_calls[1] }}" + EACH + "ONE}{% endfor %}", "parameters"
    ),
}
TAGS = {
    "hermes": ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    "mistral": ["[TOOL_CALLS]"],
    "llama3": ["<|python_tag|>"],
}


def save_family(name, folder):
    save_tiny("llama", folder, vocab_size=336, max_position_embeddings=4096)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(
        [AddedToken(tag, special=name != "hermes", normalized=False) for tag in TAGS.get(name, [])]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    return folder


class Script:
    """Lifts every token that goes on with `text`, the longest most. After a cut thought it skips ahead."""

    def __init__(self, service):
        self.text, self._tokenizer = "", service.prompts.tokenizer
        self._spelt = {}
        for token in range(self._tokenizer.size):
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
