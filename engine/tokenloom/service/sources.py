"""Opens what a model is loaded from. Its files are downloaded and checked, and no weight is read yet."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from tokenloom.devices.choice import choose_device, choose_dtype, import_cpu_kernels, open_kernels
from tokenloom.errors import LoadError
from tokenloom.model.quantisation import rounds_anything
from tokenloom.options import Options
from tokenloom.text.prompt.template import Template
from tokenloom.text.tokenizer import check_same_tokens
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import DeviceError
from tokenloom_weights.checkpoint import Checkpoint, open_checkpoint
from tokenloom_weights.spec import CheckpointError

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Sources:
    target: Checkpoint
    draft: Checkpoint | None
    device: torch.device

    def named(self, name: str) -> Self:
        return replace(self, target=replace(self.target, name=name))

    def have_changed(self) -> bool:
        """Whether any file of weights has been replaced or written to since it was opened."""
        return not all(
            file.is_unchanged() for each in (self.target, self.draft) if each for file in each.files
        )

    def open_kernels(self, options: Options) -> Kernels:
        return open_kernels(options, self.device, choose_dtype(options, self.device, self.target.dtype))


@contextmanager
def as_load_errors() -> Iterator[None]:
    """The packages under the engine have errors of their own, and callers need know only one."""
    try:
        yield
    except (CheckpointError, DeviceError) as error:
        raise LoadError(str(error)) from error


@as_load_errors()
def open_sources(model: str | os.PathLike[str], options: Options) -> Sources:
    device, template = choose_device(options), options.chat_template and read_template(options.chat_template)
    with ThreadPoolExecutor(1, "tokenloom-importer") as meanwhile:  # since the Hub takes a while to answer
        meanwhile.submit(import_cpu_kernels, options, device)
        target = open_checkpoint(model)
    if template:
        target = replace(target, chat_templates={"default": template})
    if target.block_types and options.quantize != "none" and not rounds_anything(target, options.quantize):
        log.warning("WARNING: %s is rounded already, and --quantize won't round it again.", target.name)
    draft = open_checkpoint(options.draft) if options.draft and options.guesses != 0 else None
    if draft:
        check_same_tokens(target.tokenizer_json, draft.tokenizer_json)
    return Sources(target, draft, device)


def read_template(path: str) -> str:
    try:
        source = Path(path).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise LoadError(
            f"--chat-template {str(path)[:200]} can't be read: {error.strerror}. Give a Jinja file's path."
        ) from error
    except UnicodeDecodeError as error:
        raise LoadError(f"--chat-template {path} is not in UTF-8. Save it as that.") from error
    if "messages" not in source:
        raise LoadError(f"--chat-template {path} never uses `messages`. Give the Jinja template itself.")
    Template(source, {}, f"--chat-template {path}")  # only to refuse one that has an error
    return source
