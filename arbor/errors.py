"""The errors that Arbor reports to its users. Each knows its HTTP status and OpenAI-style code."""

import difflib
import errno
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any


class ArborError(Exception):
    """A failure whose message is meant for the user."""

    status = 500
    code = "server_error"
    # Whether a run that meets this error is suspended instead of failed, since the error may be temporary.
    parks_run = False


class InvalidInput(ArborError, ValueError):
    status = 400
    code = "invalid_request"


class ContextOverflow(InvalidInput):
    code = "context_length_exceeded"

    @classmethod
    def of(cls, tokens: int, most: int, reason: str) -> "ContextOverflow":
        """Agents compact their history when they read Anthropic's wording, or OpenAI's in the `reason`."""
        return cls(f"prompt is too long: {tokens} tokens > {most} maximum. {reason}")


class EpisodeClosed(InvalidInput):
    code = "episode_closed"


class Unauthenticated(ArborError):
    status = 401
    code = "invalid_api_key"


class Forbidden(ArborError):
    status = 403
    code = "forbidden"


class NotFound(ArborError, LookupError):
    status = 404
    code = "not_found"


class EpisodeIncomplete(NotFound):
    pass


class ModelNotFound(NotFound):
    code = "model_not_found"


class BaseModelChanged(ModelNotFound):
    parks_run = True


class TeacherGone(ModelNotFound):
    parks_run = True


class HelperGone(ModelNotFound):
    parks_run = True


class RunEnded(ArborError):
    status = 409
    code = "run_ended"


class DevicesBusy(ArborError):
    status = 409
    code = "devices_busy"


class InUse(ArborError):
    status = 409
    code = "in_use"


class RunNotEnded(InUse):
    code = "run_not_ended"


class PromotionRefused(ArborError):
    status = 409
    code = "promotion_refused"


class ResultGone(ArborError):
    status = 410
    code = "result_gone"


class TooLarge(ArborError):
    status = 413
    code = "request_too_large"


class Overloaded(ArborError):
    status = 429
    code = "overloaded"


class ClientGone(ArborError):
    status = 499
    code = "client_gone"


class ProcessFailed(ArborError, RuntimeError):
    code = "process_failed"


class WorkersFailed(ProcessFailed):
    parks_run = True


class ModelRefused(WorkersFailed):
    """A worker found that the model's files cannot be loaded, so starting another is of no use."""

    status = 400


class ServerStopping(ArborError):
    status = 503
    code = "server_stopping"


class DeadlineExceeded(ArborError, TimeoutError):
    status = 504
    code = "deadline_exceeded"


class StorageFull(ArborError):
    status = 507
    code = "storage_full"
    parks_run = True


class NothingToLearn(ArborError):
    code = "nothing_to_learn"


class JudgeFailed(ArborError):
    code = "judge_failed"


def as_arbor_error(error: Exception) -> ArborError:
    """Wrap any exception. A full disk is found by its message, as errno is lost in Rust code and children."""
    known = error if isinstance(error, ArborError) else ArborError(f"{type(error).__name__}: {error}")
    if known.status == 500 and any(os.strerror(code) in str(known) for code in (errno.ENOSPC, errno.EDQUOT)):
        return StorageFull(f"the disk is full; free some space and try again ({known})")
    return known


@contextmanager
def needing_the_server(what: str) -> Iterator[None]:
    """Turn a failed import in the `with` block into advice, if only Arbor's client package is installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        if importlib.util.find_spec("zmq"):
            raise
        raise ArborError(
            f"{what} needs the whole of Arbor, and only its client is installed ({error}); "
            "install the package arbor-rl, or use a server that runs elsewhere"
        ) from None


def copy_of(error: ArborError) -> ArborError:
    """Copy an error for one caller, since an exception raised to many would gather all their tracebacks."""
    return type(error)(*error.args)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Words to append to the refusal of an unknown name. They are empty if no known name is like it."""
    closest = difflib.get_close_matches(name[:100], list(known), n=1, cutoff=0.7)
    return f" (did you mean {closest[0]}?)" if closest else ""


def describe_problems(
    problems: Iterable[Mapping[str, Any]], keys_at: Callable[[Sequence[Any]], Iterable[str]] = lambda _: ()
) -> str:
    """Turn pydantic's errors into one line that names each field. `keys_at` lists a section's known keys."""
    lines = []
    for problem in list(problems)[:10]:
        field = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            *section, key = problem["loc"]
            message = "unknown key" + suggestion(str(key), keys_at(section))
        lines.append(f"{field}: {message}" if field else message)
    return "; ".join(lines)
