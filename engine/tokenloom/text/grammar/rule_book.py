"""Collects the rules of one grammar, in llguidance's dialect of Lark."""

import hashlib

ANYTHING = "(?s:.*)"
JSON_KEY = r'"[^"\\\x00-\x1f\x7f]*"'


class RuleBook(dict[str, str]):
    """A rule is named after its body, so the many arguments that are plain strings share one."""

    def rule(self, body: str, lazy: bool = False) -> str:
        """A `lazy` one ends at its first match, and then wins over whatever else the text might be."""
        name = "r" + digest(f"{lazy}{body}")
        self[name + "[lazy]" * lazy] = body
        return name

    def terminal(self, body: str) -> str:
        """One lexeme. It may be made with & and ~, and its alternatives cost the parser nothing."""
        name = "T" + digest(body).upper()
        self[name] = body
        return name

    def lark(self) -> str:
        return "".join(f"{name}: {body}\n" for name, body in self.items())


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def lexeme(pattern: str) -> str:
    return f"/{pattern}/" if pattern else ""


def either(options: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})" if any(options) else ""
