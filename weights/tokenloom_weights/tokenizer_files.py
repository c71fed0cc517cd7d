"""What the text layer needs from a checkpoint: the tokenizer, chat templates and special tokens."""

from functools import lru_cache
from pathlib import PurePosixPath

from tokenizers import Tokenizer

from tokenloom_weights.folder import TEMPLATE_FOLDER, Folder
from tokenloom_weights.settings import Settings

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
DEFAULT_TEMPLATE = "chat_template.jinja"
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


@lru_cache(maxsize=1)
def parsed(tokenizer_json: str) -> Tokenizer:
    """Parsing takes up to a second, so the one that was checked last is kept for its use."""
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def tokenizer_json(folder: Folder) -> str:
    if TOKENIZER not in folder.files:
        raise folder.missing(
            TOKENIZER,
            "Copy it from the base model, or write one with "
            "`AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)` in transformers.",
        )
    text = folder.text(TOKENIZER)
    try:
        parsed(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise folder.damaged(TOKENIZER, error) from error
    return text


def chat_templates(folder: Folder, tokenizer_config: Settings) -> dict[str, str]:
    """By name. Template files, if there are any, replace all that tokenizer_config.json holds."""
    paths = map(PurePosixPath, sorted(folder.files))
    files = {path.stem: str(path) for path in paths if path.match(f"{TEMPLATE_FOLDER}/*.jinja")}
    if DEFAULT_TEMPLATE in folder.files:
        files["default"] = DEFAULT_TEMPLATE
    if files:
        return {name: folder.text(file) for name, file in files.items()}

    value = tokenizer_config.values.get("chat_template") or []
    templates = {}
    for entry in value if isinstance(value, list) else [{"name": "default", "template": value}]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
            case _:
                raise tokenizer_config.invalid("chat_template", "a template or a list of named templates")
    return templates


def special_tokens(folder: Folder, tokenizer_config: Settings) -> dict[str, str]:
    """Each role's text. The older special_tokens_map.json fills in what tokenizer_config.json leaves out."""
    tokens = {}
    for settings in (folder.settings("special_tokens_map.json"), tokenizer_config):
        for role in filter(settings.has, ROLES):
            match settings.values[role]:
                case str(text) | {"content": str(text)}:
                    tokens[role] = text
                case _:
                    raise settings.invalid(role, "a token's text")
    return tokens
