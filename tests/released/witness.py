"""python witness.py CASES.json: prints the replies of whichever tokenloom is on the path, bit for bit.

It is run under the first release and under this code, so it keeps to the released Python API.
"""

import json
import sys
from pathlib import Path

import tokenloom
from tokenloom import LLM, SamplingParams

PROMPT = [3 + (index * index) % 290 for index in range(75)]
CHAT = [{"role": "user", "content": "The cat sat on the mat."}]
GREEDY = SamplingParams(max_tokens=8, temperature=0, logprobs=3, ignore_eos=True)
SAMPLED = SamplingParams(
    max_tokens=8,
    temperature=0.9,
    top_k=40,
    top_p=0.95,
    min_p=0.01,
    seed=5,
    n=2,
    repetition_penalty=1.1,
    frequency_penalty=0.2,
    logit_bias={7: 1.5},
    logprobs=3,
    ignore_eos=True,
)


def bits(reply):
    def exactly(token):
        return [token.id, token.logprob.hex()]

    return [[list(map(exactly, (token, *token.top))) for token in choice.tokens] for choice in reply.choices]


def observe(model, options):
    with LLM(model, device="cpu", threads=1, kv_cache_tokens=512, **options) as llm:
        replies = [llm.generate(PROMPT, GREEDY), llm.chat(CHAT, SAMPLED)]
        # This one goes on from a reply, so it reaches into blocks that decoding wrote.
        replies.append(llm.generate([*PROMPT, *(token.id for token in replies[0].choices[0].tokens)], GREEDY))
    return {
        "bits": list(map(bits, replies)),
        "computed": [reply.usage.prompt_tokens - reply.usage.cached_tokens for reply in replies],
    }


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    print(
        json.dumps(
            {"code": tokenloom.__file__, "cases": {name: observe(*case) for name, case in cases.items()}}
        )
    )
