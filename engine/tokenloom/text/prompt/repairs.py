"""Rearranges messages that a template would refuse or drop into ones that it shows.

Each repair has sample conversations, and a template gets the repair only if it fails one of them. A sample
has a letter for each message, which `habits.SAMPLES` explains. Repairs are tried and made in this order.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby

from tokenloom.text.conversation import Message, Role
from tokenloom.text.prompt.supplied import AFTER_RESULTS, fenced_result

Messages = list[Message]
Repair = Callable[[Messages], Messages]


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def names_in_text(messages: Messages) -> Messages:
    """Not the assistant's own: the model never wrote that, and would start to."""
    return [
        replace(each, text=f"{each.name}: {each.text}", name="")
        if each.name and each.role in ("user", "system")
        else each
        for each in messages
    ]


def results_from_user(messages: Messages) -> Messages:
    repaired: Messages = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            repaired.append(
                Message("user", "\n".join(fenced_result(each.text) for each in run) + AFTER_RESULTS)
            )
        else:
            repaired += run
    return repaired


def merge(role: Role, messages: Messages) -> Messages:
    """Makes one message of those in a row that have this role."""
    merged: Messages = []
    for each in messages:
        if merged and merged[-1].role == each.role == role and not merged[-1].calls:
            last = merged.pop()
            each = replace(
                each, text=joined(last.text, each.text), reasoning=joined(last.reasoning, each.reasoning)
            )
        merged.append(each)
    return merged


def late_system_from_user(messages: Messages) -> Messages:
    return messages[:1] + [
        replace(each, role="user") if each.role == "system" else each for each in messages[1:]
    ]


def system_in_user(which: int, messages: Messages) -> Messages:
    """Starts the first (0) or the last (-1) of the user's messages with the system prompt."""
    if not messages or messages[0].role != "system":
        return messages
    system, *rest = messages
    if not (places := [at for at, each in enumerate(rest) if each.role == "user"]):
        return [replace(system, role="user"), *rest]
    user = rest[places[which]]
    rest[places[which]] = replace(user, text=joined(system.text, user.text))
    return rest


def one_call_each(messages: Messages) -> Messages:
    """Each call is followed by its own result."""
    repaired: Messages = []
    waiting: Messages = []
    for each in messages:
        if each.role != "tool":
            repaired, waiting = repaired + waiting, []
        elif waiting and (repaired[-1].role == "tool" or repaired[-1].calls[0].id != each.call_id):
            count = 1 + next((at for at, call in enumerate(waiting) if call.calls[0].id == each.call_id), 0)
            repaired, waiting = repaired + waiting[:count], waiting[count:]
        waiting += [Message("assistant", "", (call,)) for call in each.calls[1:]]
        repaired.append(replace(each, calls=each.calls[:1]))
    return repaired + waiting


def user_first(messages: Messages) -> Messages:
    start = int(bool(messages) and messages[0].role == "system")
    if messages[start:] and messages[start].role == "user":
        return messages
    return [*messages[:start], Message("user", ""), *messages[start:]]


def some_user(messages: Messages) -> Messages:
    return messages if any(each.role == "user" for each in messages) else user_first(messages)


def reply_before_user(messages: Messages) -> Messages:
    """Mistral's templates count calls and results as neither side's turn."""
    repaired: Messages = []
    for each in messages:
        if each.role == "user" and repaired and (repaired[-1].role == "tool" or repaired[-1].calls):
            repaired.append(Message("assistant", ""))
        repaired.append(each)
    return repaired


def no_empty_reply(messages: Messages) -> Messages:
    return [
        replace(each, text=" ") if each.role == "assistant" and not (each.text or each.calls) else each
        for each in messages
    ]


def text_apart_from_calls(messages: Messages) -> Messages:
    """For a model whose calls must be its whole reply."""
    return [
        part
        for each in messages
        for part in (
            [replace(each, calls=()), Message("assistant", "", each.calls)]
            if each.text and each.calls
            else [each]
        )
    ]


REPAIRS: tuple[tuple[Repair, tuple[str, ...]], ...] = (
    (names_in_text, ("n",)),
    (results_from_user, ("uct",)),
    (late_system_from_user, ("suasu", "sucts")),
    (partial(system_in_user, 0), ("su",)),
    (partial(system_in_user, -1), ("suct", "sua")),  # which is where Nemo's has it, until a result comes
    (one_call_each, ("u2tt",)),
    (user_first, ("au", "ctau")),
    (some_user, ("s",)),
    (partial(merge, "user"), ("uu",)),
    (partial(merge, "assistant"), ("uaau",)),
    (reply_before_user, ("uctu",)),
    (no_empty_reply, ("ueu",)),
)
