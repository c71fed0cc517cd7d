"""Picks a model's files by their names, which look like Llama-3.2-1B-Q4_K_M-00001-of-00002.gguf.

Q4_K_M there is the tag: it says how the weights were rounded, and tells a repository's files apart.
"""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from tokenloom_weights.folder import Folder
from tokenloom_weights.spec import CheckpointError

DEFAULT_TAG = "Q4_K_M"
MOST_LISTED = 40
# Files that begin so are no models: macOS's notes, and small networks that guess a model's next tokens.
OTHER_STARTS = ("._", "mtp-", "eagle3-", "dflash-", "dspark-")

ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
PART_NUMBER = re.compile(r"(?<=-)\d{5}(?=-of-(\d{5})\.gguf$)", re.IGNORECASE)
TAG = re.compile(
    r"(?<![A-Z\d])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)(?:_(?!IMAT)[A-Z\d]+)*(?![A-Z\d])"
)


@dataclass(frozen=True, slots=True)
class GgufFiles:
    name: str  # the model's
    folder: Folder
    files: tuple[str, ...]  # one, or all the parts in order


def stem_of(file: str) -> str:
    return ENDING.sub("", PurePosixPath(file).name)


def tag_of(file: str) -> str:
    """The last one in its path, since a subfolder may carry it. Empty if there is none."""
    return ["", *TAG.findall(ENDING.sub("", file).upper())][-1]


def is_model(file: str) -> bool:
    """Beside the models also lie vision projectors, and the statistics that guided the rounding."""
    stem = stem_of(file).lower()
    is_other = "mmproj" in stem or ("imatrix" in stem and not tag_of(file)) or stem.startswith(OTHER_STARTS)
    return bool(ENDING.search(file)) and not is_other


def models_in(folder: Folder) -> list[str]:
    """The first file of each, whether or not that part is there."""
    return sorted({PART_NUMBER.sub("00001", file) for file in folder.files if is_model(file)})


def parts_of(folder: Folder, file: str) -> tuple[str, ...]:
    """All the files of the model that this one belongs to."""
    split = PART_NUMBER.search(file)
    count = int(split[1]) if split else 0
    parts = tuple(PART_NUMBER.sub(f"{number:05}", file) for number in range(1, count + 1)) or (file,)
    for part in parts:
        if part not in folder.files:
            raise folder.missing(part, f"The model is split into {count} files, and needs them all together.")
    return parts


def choose(folder: Folder, tag: str | None) -> str:
    """The first file of the model that has this tag, or this file name."""
    models, wanted = models_in(folder), (tag or DEFAULT_TAG).upper()
    matches = (
        [file for file in models if wanted in (file.upper(), stem_of(file).upper())]
        or [file for file in models if tag_of(file) == wanted]
        or [file for file in models if tag_of(file) == f"UD-{wanted}"]
    )
    # Some repositories have the same model both whole and in parts.
    if len({ENDING.sub("", file) for file in matches}) == 1:
        return min(matches, key=len)
    if not models:
        raise folder.missing("GGUF file of a model", "Choose a repository or folder that has one.")
    labels = list(dict.fromkeys(label_of(file, models) for file in matches or models))
    listed = ", ".join(labels[:MOST_LISTED]) + ", ..." * (len(labels) > MOST_LISTED)
    cure = f"Name one of these, as in {folder.name}:{labels[0]}. It has {listed}."
    if matches:
        raise CheckpointError(f"{folder.name} has several {wanted} files. {cure}")
    raise folder.missing(f"{tag or DEFAULT_TAG} file", cure)


def label_of(file: str, models: list[str]) -> str:
    """What picks this model out after a colon: its tag if no other has the same, or else its file."""
    namesakes = {ENDING.sub("", other) for other in models if tag_of(other) == tag_of(file)}
    return tag_of(file) if tag_of(file) and len(namesakes) == 1 else file


def in_folder(folder: Folder, tag: str | None) -> GgufFiles:
    models = models_in(folder)
    file = models[0] if len(models) == 1 and not tag else choose(folder, tag)
    return GgufFiles(stem_of(file), folder, parts_of(folder, file))


def in_repository(folder: Folder, tag: str | None) -> GgufFiles:
    file = choose(folder, tag)
    return GgufFiles(f"{folder.name}:{label_of(file, models_in(folder))}", folder, parts_of(folder, file))
