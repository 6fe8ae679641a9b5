"""Locating a model's files in a directory, in the Hugging Face cache, or on the Hub, in that order."""

import re
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import httpx  # The HTTP library that the installed huggingface_hub uses.

from jaxdet.errors import InputError

CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAME = "model.safetensors"
MODEL_FILENAMES = (CONFIG_FILENAME, WEIGHTS_FILENAME)
MAX_CONFIG_BYTES = 16 << 20

_REPOSITORY_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CACHE_DIRECTORY_PREFIX = "models--"


def find_config_file(source: str | Path, *, needs_weights: bool = True) -> Path:
    """Returns the local path of the config of the model `source`, which is a directory or a model name on the Hub.

    A cached model is returned without checking the Hub for a newer commit. With `needs_weights`, a config that is
    cached without its weights does not count, because the Hub may no longer have the weights of its commit.
    """
    directory = Path(source).expanduser()
    if source and directory.is_dir():
        return _require_file(directory / CONFIG_FILENAME)
    if directory.is_file():
        raise InputError(f"{source} is a file; pass the directory that contains {' and '.join(MODEL_FILENAMES)}")
    if not isinstance(source, str) or not _REPOSITORY_ID_PATTERN.fullmatch(source):
        raise InputError(_format_unknown_source(source))

    try:
        cached_path = try_to_load_from_cache(source, CONFIG_FILENAME)
    except errors.HFValidationError as error:
        raise InputError(_format_unknown_source(source)) from error
    if isinstance(cached_path, str) and (not needs_weights or Path(cached_path).with_name(WEIGHTS_FILENAME).is_file()):
        return Path(cached_path)
    return _download_file(source, CONFIG_FILENAME, commit=None)


def find_weights_file(source: str | Path, config_path: Path) -> Path:
    """Returns the local path of the weights of the commit that `config_path`, from `find_config_file`, belongs to."""
    weights_path = config_path.with_name(WEIGHTS_FILENAME)
    if weights_path.is_file() or Path(source).expanduser().is_dir():
        return _require_file(weights_path)
    return _download_file(str(source), WEIGHTS_FILENAME, commit=config_path.parent.name)


def is_in_hub_cache(directory: Path) -> bool:
    """Returns whether `directory` is in a model's snapshots in a Hugging Face cache, which may be a copied one."""
    resolved_directory = directory.resolve()
    return any(
        path.name == "snapshots" and path.parent.name.startswith(_CACHE_DIRECTORY_PREFIX)
        for path in resolved_directory.parents
    )


def _require_file(path: Path) -> Path:
    if not path.is_file():
        required_files = " and ".join(MODEL_FILENAMES)
        raise InputError(f"{path.parent} has no {path.name}; a model directory must contain {required_files}")
    return path


def _download_file(repository_id: str, filename: str, commit: str | None) -> Path:
    """Downloads a file of `commit`, by default the latest, into the cache directory that is named after the commit."""
    try:
        # Offline, this request fails immediately, whereas a download would retry for 30 seconds.
        get_hf_file_metadata(hf_hub_url(repository_id, filename, revision=commit))
        return Path(hf_hub_download(repository_id, filename, revision=commit))
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository_id} is gated: request access on its Hub page, then run `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(_format_unknown_source(repository_id)) from error
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(f"{repository_id} has no {filename} on the Hugging Face Hub") from error
    except (httpx.HTTPError, errors.LocalEntryNotFoundError, errors.FileMetadataError, ConnectionError) as error:
        raise InputError(_format_request_error(repository_id, error)) from error


def _format_request_error(repository_id: str, error: Exception) -> str:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status_code = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return f"{_format_unknown_source(repository_id)} (HTTP status {status_code})"
    if status_code == HTTPStatus.TOO_MANY_REQUESTS:
        return (
            f"cannot download {repository_id}: the Hugging Face Hub's rate limit is exceeded (HTTP status 429). "
            "Retry in a few minutes, or run `hf auth login` for a higher limit"
        )
    urls = " and ".join(hf_hub_url(repository_id, name) for name in MODEL_FILENAMES)
    return (
        f"{repository_id} is not in the cache ({constants.HF_HUB_CACHE}) and the Hugging Face Hub cannot be "
        f"reached. Download {urls} into one directory, and pass that directory instead of the name"
    )


def _format_unknown_source(source: str | Path) -> str:
    return f"{source} is neither a directory nor a model on the Hugging Face Hub, such as timm/resnet18.tv_in1k"
