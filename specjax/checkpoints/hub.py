"""Downloads from the Hugging Face hub. Only data is fetched, never code."""

import json
import logging
import threading
from concurrent.futures import Future
from fnmatch import fnmatch
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from specjax.utils.errors import CheckpointError, show, summary

logger = logging.getLogger("specjax")

# Seconds to wait for the hub's list of a model's files. `fetch_description` says which applies.
SHORT_WAIT = 3
LONG_WAIT = 60

_CONFIGS = ("config.json", "params.json", "adapter_config.json")
# A checkpoint's "description": the patterns of all the files that are read, except its weights.
DESCRIPTIVE_FILES = [
    *_CONFIGS,
    *("generation_config.json", "hf_quant_config.json", "freq_*.pt", "mask_embedding.pt"),
    *("model.safetensors.index.json", "pytorch_model.bin.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "assessment.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
]


class _Listing(NamedTuple):
    commit: str
    files: list[str]


def no_config(name: str) -> CheckpointError:
    return CheckpointError(
        f"{show(name)} has no config.json. Give a checkpoint in the format of transformers; GGUF "
        "files are not read, and an adapter goes in lora=."
    )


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
        name += f" at the revision {show(revision)}" if revision else ""
        advice = (
            f"{name} is not a folder, is not in the local cache, and could not be downloaded "
            f"({summary(error.__cause__ or error)}). Check the name, the network and the free "
            "disk space, or give the path of a folder that holds the model."
        )
    return CheckpointError(advice)


def fetch_description(repo: str, revision: str | None, optional: bool = False) -> Path:
    """Downloads all but the weights, and returns their folder, which is named after the commit.

    When the hub is unavailable, the cached copy is used, whichever program downloaded it. The hub
    is given only `SHORT_WAIT` to answer if that copy has weights, or if the model is `optional`.
    """
    cached = None
    listing = None
    has_weights = False
    try:
        cached = _cached_folder(repo, revision)
        has_weights = cached is not None and any(
            file.suffix in (".safetensors", ".bin") for file in cached.iterdir()
        )
        wait = SHORT_WAIT if has_weights or optional else LONG_WAIT
        listing = _list_files(repo, revision, wait)
        return _download_description(repo, revision, listing, cached)
    except CheckpointError:
        raise
    except Exception as error:
        # An interrupted download may have left the description incomplete. Such a copy is not
        # used, or its weights would be downloaded for nothing.
        interrupted = listing is not None and not has_weights
        if cached is None or interrupted or not _is_unavailable(error):
            raise _explain(error, repo, revision) from error
        logger.info("Using the cached copy of %s (%s)", repo, summary(error))
        return cached


def _is_unavailable(error: Exception) -> bool:
    """Whether the hub is out of reach or withholds the model, so that a cached copy may serve."""
    from huggingface_hub import errors

    if isinstance(error, errors.RevisionNotFoundError):
        return False
    # The library's HTTP client differs between releases. Its errors share a base with the hub's.
    client_errors = errors.HfHubHTTPError.__bases__
    # A network's log-in page answers in the hub's place, and not in JSON.
    return isinstance(error, (OSError, json.JSONDecodeError, *client_errors))


def _cached_folder(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in _CONFIGS:
        path = try_to_load_from_cache(repo, name, revision=revision)
        if isinstance(path, str):
            return Path(path).parent
    return None


def _list_files(repo: str, revision: str | None, seconds: float) -> _Listing:
    """Asks the hub for the revision's commit and files, and waits at most `seconds`.

    The request runs in a thread, because the HTTP client's own timeout does not cover the DNS
    look-up, and starts anew for each of the host's addresses.
    """
    from huggingface_hub import HfApi

    answer: Future[Any] = Future()

    def ask() -> None:
        try:
            answer.set_result(HfApi().model_info(repo, revision=revision, timeout=seconds))
        except Exception as error:
            answer.set_exception(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(seconds)
    if not answer.done():
        raise TimeoutError(f"the hub did not answer within {seconds:g} seconds")
    info = answer.result()
    return _Listing(info.sha, [file.rfilename for file in info.siblings or ()])


def _download_description(
    repo: str, revision: str | None, listing: _Listing, cached: Path | None
) -> Path:
    """Downloads file by file, since some mirrors lack the listing that a snapshot needs."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **{**options, "disable": True})

    config = next((name for name in _CONFIGS if name in listing.files), None)
    if config is None:
        raise no_config(repo)
    download = partial(hf_hub_download, repo, tqdm_class=Silent)
    for name in listing.files:
        if any(fnmatch(name, pattern) for pattern in DESCRIPTIVE_FILES):
            download(name, revision=listing.commit)
    if cached is None or cached.name != listing.commit:
        # A download by the revision's name makes the cache record which commit that is.
        download(config, revision=revision)
    return Path(download(config, revision=listing.commit)).parent


def tensor_names(repo: str, folder: Path, filename: str) -> list[str]:
    """Reads only a safetensors file's header. Any failure is left for the download to explain."""
    from huggingface_hub import HfApi

    try:
        header = HfApi().parse_safetensors_file_metadata(repo, filename, revision=folder.name)
    except Exception:
        return []
    return list(header.tensors)


def fetch_weights(repo: str, folder: Path, filename: str) -> bool:
    """Downloads one file into `folder`, unless it is there. Returns False if the hub lacks it."""
    from huggingface_hub import errors, hf_hub_download

    if (folder / filename).exists():
        return True
    logger.info("Fetching %s of %s", filename, repo)
    try:
        hf_hub_download(repo, filename, revision=folder.name)
    except errors.RemoteEntryNotFoundError:
        return False
    except errors.GatedRepoError as error:
        raise _explain(error, repo, folder.name) from error
    except Exception as error:
        # A mirror may answer without the hub's own code for a missing file.
        response = getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND:
            return False
        raise CheckpointError(
            f"The weights of {show(repo)} are not all in the local cache, and {filename} could "
            f"not be downloaded ({summary(error.__cause__ or error)}). Check the network and the "
            "free disk space."
        ) from error
    return True
