"""Downloads a model's files by name, as `from_pretrained` does, so a mirror need not list them.

Only a 404 says that a file does not exist. Any other failure stops the run.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from common import distributed
from common.files import digest
from common.messages import Stop, first_line, require

_CONFIGS = ("config.json", "adapter_config.json")


def name_and_revision(model: str) -> tuple[str, str | None]:
    """Of NAME@REVISION. A folder's name may hold an @ of its own."""
    name, _, revision = (model, "", "") if Path(model).expanduser().is_dir() else model.partition("@")
    return name, revision or None


class Snapshot:
    """One commit of a model, as a `folder` in Hugging Face's cache. On each node, one rank downloads for all."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._name, self._revision = name_and_revision(model)
        folder, outage = distributed.once_on_each_node(f"model {model}", self._locate)
        self.folder = Path(folder)
        self.outage: str = outage
        """Why the Hub cannot be asked, if it cannot. The cache then has to do."""

    def fetch(self, names: Sequence[str], show_progress: bool = False) -> None:
        """Download those of these files that exist, in this order. In an outage it does nothing."""
        if not self.outage and not all(map(self.is_known, names)):
            what = f"model {self._model} {digest(names)}"
            distributed.once_on_each_node(what, lambda: self._fetch(names, show_progress))

    def is_known(self, name: str) -> bool:
        """Whether the cache has this file, or a record that it does not exist."""
        return (self.folder / name).is_file() or self._absence(name).is_file()

    def require_known(self, name: str, remedy: str = "") -> None:
        if self.outage and not self.is_known(name):
            raise self._failure(name, self.outage, remedy)

    def _locate(self) -> tuple[str, str]:
        """The folder, and any outage. The library itself would fall back on its cache without saying so."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        outage = ""
        for name in _CONFIGS:
            try:
                get_hf_file_metadata(hf_hub_url(self._name, name, revision=self._revision))
                break
            except Exception as error:  # the library's errors share no base with those of its HTTP client
                outage = outage or _cause(error)
        else:
            for cached in filter(None, map(self._cached, _CONFIGS)):
                return str(cached.parent), outage
        for name in _CONFIGS:
            if path := self._download(name):
                return str(path.parent), ""
        raise self._failure(_CONFIGS[0], "there is no such model, revision or file")

    def _cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):  # it is not the name of a model
            if isinstance(path := try_to_load_from_cache(self._name, name, revision=self._revision), str):
                return Path(path)
        return None

    def _fetch(self, names: Sequence[str], show_progress: bool) -> None:
        for name in (name for name in names if not self.is_known(name)):
            if path := self._download(name, show_progress):
                require(path == self.folder / name, f"{self._model} changed on the Hub just now. Run again.")
            else:  # mirrors often leave out the header that makes the library record this
                with suppress(OSError):
                    self._absence(name).parent.mkdir(parents=True, exist_ok=True)
                    self._absence(name).touch()

    def _download(self, name: str, show_progress: bool = False) -> Path | None:
        """None if there is no such file."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import GatedRepoError
        from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

        is_shown = show_progress and os.environ.get("GROUP_RANK", "0") == "0"
        (enable_progress_bars if is_shown else disable_progress_bars)()
        try:
            return Path(hf_hub_download(self._name, name, revision=self._revision))
        except GatedRepoError:
            raise Stop(
                f"The model {self._model} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
            ) from None
        except Exception as error:
            if _is_missing(error):
                return None
            raise self._failure(name, _cause(error)) from None

    def _absence(self, name: str) -> Path:
        """Where the cache's documented layout records a missing file."""
        return self.folder.parent.parent / ".no_exist" / self.folder.name / name

    def _failure(self, name: str, cause: str, remedy: str = "") -> Stop:
        return Stop(
            f"The model {self._model} is not a folder here, and the Hub did not give its {name} ({cause}). "
            f"Check the name and the network; for a private or gated model, run `hf auth login`. {remedy}".strip()
        )


def _is_missing(error: BaseException) -> bool:
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(getattr(response, "status_code", None) == 404 for response in responses)


def _cause(error: BaseException) -> str:
    return first_line(error.__cause__ or error) or type(error).__name__
