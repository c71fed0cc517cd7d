"""Lists the models in the Hugging Face cache, and says which can be run. It reads no weights."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from tokenloom_weights import bert
from tokenloom_weights.families import read_config
from tokenloom_weights.file_kinds import CONFIG, holds, no_config, only_gguf, weight_files
from tokenloom_weights.folder import Folder
from tokenloom_weights.gguf_files import tensors
from tokenloom_weights.gguf_files.header import read_headers
from tokenloom_weights.gguf_files.model_spec import read_spec, without_prediction_layers
from tokenloom_weights.gguf_files.naming import ENDING, label_of, models_in, parts_of
from tokenloom_weights.gguf_files.tokenizer import check_kind
from tokenloom_weights.hub_cache import IncompleteError, cached_repositories, is_whole, snapshots_of
from tokenloom_weights.matching import match_tensors
from tokenloom_weights.shards import list_tensors
from tokenloom_weights.spec import CheckpointError
from tokenloom_weights.tokenizer_files import TOKENIZER

INCOMPLETE = "incomplete download"


@dataclass(frozen=True, slots=True)
class CachedModel:
    name: str  # as `serve` takes it
    format: str = ""  # "safetensors" or "GGUF". Empty if it has no weights in either
    size: int = 0  # in bytes, of what has been downloaded
    problem: str | None = None  # why it can't be run
    encoder: bool = False  # it makes embeddings, and no text


def cached_models() -> list[CachedModel]:
    models: list[CachedModel] = []
    for repo in {repo.lower(): repo for repo in cached_repositories()}.values():
        try:
            models += models_of(repo) or [CachedModel(repo, problem=INCOMPLETE)]
        except OSError as error:
            models.append(CachedModel(repo, problem=in_brief(error, repo)))
    return sorted(models, key=lambda model: model.name.lower())


def models_of(repo: str) -> list[CachedModel]:
    """Of a model that several commits have, the copy that a start without a network would take."""
    snapshots, models = snapshots_of(repo, reason=""), dict[str, CachedModel]()
    if plain := [snapshot for snapshot in snapshots if snapshot.files and not only_gguf(snapshot.files)]:
        model = safetensors_model(next(filter(is_whole, plain), plain[0]))
        if model.format or len(plain) == len(snapshots):  # a config alone may belong to the GGUF files
            models[model.name] = model
    for snapshot in snapshots:
        for model in gguf_models(snapshot):
            if model.name not in models or (models[model.name].problem and not model.problem):
                models[model.name] = model
    return list(models.values())


def safetensors_model(folder: Folder) -> CachedModel:
    problem = problem_of(partial(check_safetensors, folder), folder.name)
    return CachedModel(
        name=folder.name,
        format="safetensors" if holds(folder.files, ".safetensors") else "",
        size=size_of(folder, (file for file in folder.files if not ENDING.search(file))),
        problem=problem,
        encoder=not problem and is_encoder(folder),
    )


def is_encoder(folder: Folder) -> bool:
    return folder.settings(CONFIG).values.get("model_type") == "bert"


def check_safetensors(folder: Folder) -> None:
    if CONFIG not in folder.files:
        raise no_config(folder.name, folder.files)
    if is_encoder(folder):
        bert.read_encoder(folder)
        return
    family, spec = read_config(folder.settings(CONFIG))
    match_tensors(folder.name, family, spec, list_tensors(folder, weight_files(folder)))
    if TOKENIZER not in folder.files:
        raise folder.missing(TOKENIZER, cure="")


def gguf_models(folder: Folder) -> Iterator[CachedModel]:
    models = models_in(folder)
    for first in models:
        parts = (file for file in folder.files if ENDING.sub(".gguf", file) == ENDING.sub(".gguf", first))
        yield CachedModel(
            name=f"{folder.name}:{label_of(first, models)}",
            format="GGUF",
            size=size_of(folder, parts),
            problem=problem_of(partial(check_gguf, folder, first), folder.name),
        )


def check_gguf(folder: Folder, first: str) -> None:
    header = without_prediction_layers(read_headers(folder, parts_of(folder, first)))
    tensors.match_tensors(header, *read_spec(header))
    check_kind(header.metadata)


def size_of(folder: Folder, files: Iterable[str]) -> int:
    return sum(folder.path(file).stat().st_size for file in files)


def problem_of(check: Callable[[], None], repo: str) -> str | None:
    try:
        check()
    except Exception as error:  # the cache holds what any program has put there, and the list must go on
        return in_brief(error, repo)
    return None


def in_brief(error: Exception, repo: str) -> str:
    """The cause, without the cure and without the model's name."""
    if isinstance(error, IncompleteError):
        return f"{INCOMPLETE}, with no {error.file}"
    if isinstance(error, CheckpointError):
        return str(error).partition(". ")[0].replace(f" of {repo}", "").replace(f"{repo} ", "it ", 1)
    return f"it can't be read ({error})"
