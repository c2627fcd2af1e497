"""Downloads from the Hugging Face hub. Only data is fetched, never code."""

import contextlib
import logging
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from specjax.core.errors import CheckpointError, show, summary

logger = logging.getLogger("specjax")

DESCRIPTIVE_FILES = [
    *("config.json", "params.json", "generation_config.json", "adapter_config.json"),
    *("freq_*.pt", "mask_embedding.pt"),
    *("model.safetensors.index.json", "pytorch_model.bin.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
]


def _explain(error: Exception, repo: str, revision: str | None) -> CheckpointError:
    from huggingface_hub import errors

    name = show(repo)
    if isinstance(error, errors.HFValidationError):
        advice = f"{name} is neither a folder nor a hub id such as 'owner/name'."
    elif isinstance(error, errors.GatedRepoError):
        advice = f"{name} is gated. Accept its terms on the hub, then run `hf auth login`."
    elif isinstance(error, errors.RevisionNotFoundError):
        advice = f"{name} has no revision {show(revision)}. Give a branch, a tag or a commit."
    elif isinstance(error, errors.RepositoryNotFoundError):
        advice = (
            f"{name} is neither a folder nor a model on the hub. Check the spelling; "
            "if it is private, run `hf auth login`."
        )
    else:
        advice = (
            f"{name} is not a folder, is not in the local cache, and could not be downloaded "
            f"({summary(error.__cause__ or error)}). Check the name, the network and the free "
            "disk space, or give the path of a folder that holds the model."
        )
    return CheckpointError(advice)


def fetch_description(repo: str, revision: str | None) -> Path:
    """The folder of everything but the weights. Its name is the commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **{**options, "disable": True})

    options: dict[str, Any] = {"revision": revision, "tqdm_class": Silent}
    try:
        return Path(snapshot_download(repo, allow_patterns=DESCRIPTIVE_FILES, **options))
    except Exception as error:  # its HTTP client's errors differ from release to release
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            with contextlib.suppress(Exception):
                if folder := _fetch_by_name(repo, options):
                    return folder
        raise _explain(error, repo, revision) from error


def _fetch_by_name(repo: str, options: dict[str, Any]) -> Path | None:
    """Some mirrors serve a model's description and its files, but not the tree of a commit."""
    from huggingface_hub import HfApi, hf_hub_download

    folder = None
    for file in HfApi().model_info(repo, revision=options["revision"]).siblings or ():
        if any(fnmatch(name := file.rfilename, pattern) for pattern in DESCRIPTIVE_FILES):
            folder = Path(hf_hub_download(repo, name, **options)).parents[name.count("/")]
            options = options | {"revision": folder.name}
    return folder


def fetch_weights(repo: str, folder: Path, filename: str) -> bool:
    """False if the repository has no such file."""
    from huggingface_hub import errors, hf_hub_download

    logger.info("Fetching %s of %s", filename, repo)
    try:
        hf_hub_download(repo, filename, revision=folder.name)
    except errors.RemoteEntryNotFoundError:
        return False
    except Exception as error:
        raise _explain(error, repo, folder.name) from error
    return True
