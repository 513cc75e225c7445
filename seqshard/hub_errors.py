"""Why a request to the Hub failed. transformers and `datasets` give one message for several of these causes."""

from collections.abc import Callable, Iterator
from http import HTTPStatus

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import parse_ratelimit_headers

from seqshard.errors import first_line

OFFLINE = (
    "it is neither a local path nor in the cache, and offline mode is on. Check the name, or unset HF_HUB_OFFLINE "
    "to download it."
)
_FROM_CACHE = "If it has been downloaded before, HF_HUB_OFFLINE=1 takes it from the cache"


def hub_failure(error: BaseException, name: str, repo_type: str, revision: str | None = None) -> str | None:
    """The cause and its remedy, to follow a colon. None if the Hub is not to blame for `error`."""
    # Both libraries may drop a failed request's error, and then say that a file or the repository is missing.
    # huggingface_hub 1.5 closes its client when it cannot connect, and tries again with that one.
    hides_cause = isinstance(error, OSError) or "the client has been closed" in str(error)
    return _explain_causes(error) or (ask_hub(name, repo_type, revision) if hides_cause else None)


def ask_hub(name: str, repo_type: str, revision: str | None = None) -> str | None:
    """What keeps this repository from being read now. Files and the API have rate limits of their own."""
    if constants.is_offline_mode():
        return None
    # A gated repository refuses this file whether or not it has one.
    requests: list[Callable[[], object]] = [
        lambda: get_hf_file_metadata(hf_hub_url(name, "config.json", repo_type=repo_type, revision=revision)),
        lambda: HfApi().repo_info(name, repo_type=repo_type, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT),
    ]
    for request in requests:
        try:
            request()
        except Exception as error:  # the HTTP client's errors have no base class in common with the Hub's
            if failure := _explain_causes(error):
                return failure
    return None


def _explain_causes(error: BaseException) -> str | None:
    return next(filter(None, map(_explain, _causes(error))), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _explain(error: BaseException) -> str | None:
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_response(error)
    if isinstance(error, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError) and constants.is_offline_mode():
        return OFFLINE
    # By name, as huggingface_hub's versions use different HTTP clients.
    if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
        return (
            f"it is no local path, and the Hub at {constants.ENDPOINT} cannot be reached ({first_line(error)}). "
            "Check the network and any proxy, or give a local copy."
        )
    return None


def _explain_response(error: errors.HfHubHTTPError) -> str | None:
    status = error.response.status_code
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        limit = parse_ratelimit_headers(error.response.headers)
        wait = f"in {limit.reset_in_seconds} seconds" if limit and not limit.remaining else "later"
        return (
            f"the Hub's rate limit was reached (HTTP 429). Try again {wait}, or set HF_TOKEN for a higher limit. "
            f"{_FROM_CACHE}."
        )
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return f"the Hub has a server error (HTTP {status}). Try again later. {_FROM_CACHE}."
    if isinstance(error, errors.GatedRepoError):
        return "it is gated. Ask for access on its page on the Hub, and set HF_TOKEN to a token of that account."
    if isinstance(error, errors.RepositoryNotFoundError):  # the Hub does not tell the two apart
        return (
            "it is no local path, and on the Hub it does not exist or is private. Check the name, and for a "
            "private one, set HF_TOKEN to a token that may read it."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return "the Hub has no such revision of it. Name one of its branches, tags or commits."
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        words = f": {error.server_message.rstrip('.')}" if error.server_message else ""
        return f"the Hub refuses access (HTTP {status}{words}). Set HF_TOKEN to a valid token that may read it."
    return None  # such as a file that the repository lacks, which the caller's own message names
