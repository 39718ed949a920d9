"""One commit of a model on the Hub. huggingface_hub downloads each file by its name, so a mirror need not list them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from common import distributed
from common.files import digest
from common.messages import Stop, first_line

_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


def name_and_revision(model: str) -> tuple[str, str | None]:
    """Split NAME@REVISION. A folder is never split, because its name may hold an @."""
    if Path(model).expanduser().is_dir():
        return model, None
    name, _, revision = model.partition("@")
    return name, revision or None


class Repository:
    """A model on the Hub. `folder` is its snapshot in the Hub's cache. On each node, one rank downloads for all."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._name, self._revision = name_and_revision(model)
        folder, self._is_offline = distributed.once_on_each_node(f"model {model}", self._locate)
        self.folder = Path(folder)

    def fetch(self, names: Sequence[str]) -> None:
        """Download the files that exist among `names`. Only a 404 means absent: any other failure stops the run."""
        if not self._is_offline:
            distributed.once_on_each_node(f"model {self._model} {digest(names)}", partial(self._fetch, names))

    def _fetch(self, names: Sequence[str]) -> None:
        with ThreadPoolExecutor(4) as pool:
            commit = self.folder.name  # the cache names a snapshot's folder by its commit
            list(pool.map(partial(self._download, revision=commit), names))  # `list` raises any download's error

    def _locate(self) -> tuple[str, bool]:
        """The snapshot's folder, and whether the Hub is out of reach, so that only cached files can be used."""
        if folder := self._cached_during_an_outage():
            return str(folder), True
        for name in _CONFIGS:
            if path := self._download(name, self._revision):
                return str(path.parent), False
        raise self._failure(_CONFIGS[0], "there is no such model, revision or file")

    def _cached_during_an_outage(self) -> Path | None:
        """The cached snapshot, if the Hub does not answer and the snapshot is complete.

        Weights are fetched last, so a snapshot that has them has every other file. Offline mode takes any snapshot.
        """
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, is_offline_mode, try_to_load_from_cache

        for name in _CONFIGS:
            try:
                cached = try_to_load_from_cache(self._name, name, revision=self._revision)
            except ValueError:  # no model can have this name
                return None
            if not isinstance(cached, str):
                continue
            folder = Path(cached).parent
            has_weights = any(path.suffix in _WEIGHT_SUFFIXES for path in folder.iterdir())
            try:
                # Only to see whether the Hub answers.
                get_hf_file_metadata(hf_hub_url(self._name, name, revision=self._revision))
            except Exception:  # the library's errors share no base with those of its HTTP client
                return folder if has_weights or is_offline_mode() else None
        return None

    def _download(self, name: str, revision: str | None) -> Path | None:
        """The file's path in the cache, or None if the Hub has no such file."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import GatedRepoError
        from huggingface_hub.utils import tqdm

        shows_progress = name.endswith(_WEIGHT_SUFFIXES) and os.environ.get("GROUP_RANK", "0") == "0"

        class Progress(tqdm):
            def __init__(self, **options: object) -> None:
                super().__init__(**options | {"disable": not shows_progress})

        try:
            return Path(hf_hub_download(self._name, name, revision=revision, tqdm_class=Progress))
        except GatedRepoError:
            raise Stop(
                f"The model {self._model} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
            ) from None
        except Exception as error:
            if _is_not_found(error) or _is_not_found(error.__cause__):
                return None
            raise self._failure(name, first_line(error.__cause__ or error) or type(error).__name__) from None

    def _failure(self, name: str, cause: str) -> Stop:
        return Stop(
            f"The model {self._model} is not a folder here, and the Hub did not give its {name} ({cause}). "
            "Check the name and the network; for a private or gated model, run `hf auth login`."
        )


def _is_not_found(error: BaseException | None) -> bool:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) == 404
