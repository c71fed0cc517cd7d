from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

from driving import new_engine, picks_of, random_tokens, request


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.8},
        {"frequency_penalty": -0.7},
        {"presence_penalty": 2},
        {
            "logit_bias": {5: 4.0, 9: 5.0},
            "frequency_penalty": 0.6,
            "presence_penalty": 0.3,
            "repetition_penalty": 1.2,
        },
    ],
)
@torch.no_grad()
def test_penalties_follow_their_definitions_and_leave_logprobs_raw(tiny, settings):
    prompt, engine = random_tokens(60, seed=3), new_engine(tiny("llama"), torch.float32)
    picks, plain = picks_of(
        engine, request(prompt, 60, temperature=0, **settings), request(prompt, 60, temperature=0)
    )
    tokens = prompt + [pick.token for pick in picks]
    rows = AutoModelForCausalLM.from_pretrained(tiny("llama"))(torch.tensor([tokens])).logits[0]
    repetition = RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0))
    for at, pick in enumerate(picks, len(prompt)):
        (logits,) = repetition(torch.tensor([tokens[:at]]), rows[at - 1][None].clone())
        for token, count in Counter(tokens[len(prompt) : at]).items():
            logits[token] -= count * settings.get("frequency_penalty", 0) + settings.get(
                "presence_penalty", 0
            )
        for token, bias in settings.get("logit_bias", {}).items():
            logits[token] += bias
        assert pick.token == logits.argmax()
        assert pick.logprob == pytest.approx(rows[at - 1].log_softmax(0)[pick.token].item(), abs=1e-3)
    assert picks != plain
