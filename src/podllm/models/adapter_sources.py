"""LORA_SOURCES: which adapter a job's `model` names, if any."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from podllm.config.settings import Settings
from podllm.fields.values import read_path
from podllm.models.files import ADAPTER_WEIGHTS

CONFIG = "adapter_config.json"
_REPOSITORY = re.compile(r"(?!.*(?:--|\.\.))(\w[\w.-]*)/\w[\w.-]{0,95}", re.ASCII)
_LONGEST_NAME = 1000


@dataclass(frozen=True)
class AdapterSources:
    folders: list[Path]
    owners: list[str]

    @classmethod
    def of(cls, settings: Settings) -> Self:
        sources = settings.lora_sources or ()
        folders = [source for source in sources if source.startswith(("/", ".", "~"))]
        return cls(
            [read_path(folder).absolute() for folder in folders],
            [source for source in sources if source not in folders],
        )

    def on_hub(self, name: str) -> bool:
        """Whether it is the id of a repository that one of the owners may have."""
        match = _REPOSITORY.fullmatch(name)
        return bool(match and match[1].lower() in map(str.lower, self.owners))

    def files(self, name: str) -> dict[str, str] | None:
        """Where its configuration and weights really are, if it is in one of the folders."""
        if len(name) > _LONGEST_NAME or not name.isprintable() or ".." in name.split("/"):
            return None
        roots = [os.path.realpath(folder) for folder in self.folders]
        for folder in self.folders:
            if (folder / name).is_relative_to(folder):  # A name may be a whole path.
                paths = {
                    file: path
                    for file in (CONFIG, *ADAPTER_WEIGHTS)
                    if os.path.isfile(path := os.path.realpath(folder / name / file))
                    and any(map(Path(path).is_relative_to, roots))
                }
                if wanted := adapter_files(list(paths)):
                    return {file: paths[file] for file in wanted}
        return None


def adapter_files(names: list[str]) -> list[str]:
    """The two files that vLLM reads, or none if either is missing."""
    weights = [name for name in ADAPTER_WEIGHTS if name in names]
    return [CONFIG, weights[0]] if CONFIG in names and weights else []
