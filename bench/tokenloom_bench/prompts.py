"""The texts of the built-in workloads."""

# Each is one token, after a space, in common tokenizers.
WORDS = (
    "time year people way day man thing woman life child world school state family student group country "
    "problem hand part place case week company system program question work night point home water room "
    "mother area money story fact month book eye job word business issue side kind head house service friend "
    "father power hour game line end member law car city name team minute idea body back face level office "
    "door health person art war history party result change morning reason research girl moment air force"
)

MODULE = """def read_scores(path):
    scores = {}
    for line in open(path):
        player, points = line.split()
        scores[player] = scores.get(player, 0) + int(points)
    return scores


def best_players(scores, count=3):
    ranked = sorted(scores, key=scores.get, reverse=True)
    return ranked[:count]
"""
NOTICE = (
    "The reading room opens at nine on weekdays and closes at six. Members may borrow up to eight books for "
    "three weeks, and renew them twice. Bags must be left in the lockers by the stairs, and food is not "
    "allowed past the front desk."
)
PROMPTS = {
    "edit": [
        f"```python\n{MODULE}```\nWrite this whole file again with best_players renamed to leaders.",
        f"{NOTICE}\n\nRepeat the text above, with nine changed to ten.",
    ],
    "code": [
        "Write a Python function that returns the prime numbers below n.",
        "Write a Python class for a bank account with deposit and withdraw.",
    ],
    "prose": ["Explain why bread rises.", "Describe a walk through a town early in the morning."],
}

AGENT_SYSTEM = (
    "You are a careful coding assistant. You work in one project, through the tools that you are given. "
    "Read a file before you change it, make the smallest change that does the job, and say what you did."
)
AGENT_TASK = "Find out why the leader board shows the wrong players."
AGENT_SUMMARY = "So far: the scores are read correctly, and the ranking is yet to be checked."
