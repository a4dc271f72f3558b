"""The server's own log: one line for each event."""

import logging
import os
import re


class _OneLine(logging.Formatter):
    """Only the traceback of a bug takes more."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        # What spans lines is the end of a child's log, whose last error is the cause.
        first, *rest = record.message.strip().splitlines() or [""]
        rest = [line.strip() for line in rest if re.search(r"(Error|Exception): \S", line)] or rest
        record.message = re.sub(r"[\x00-\x1f\x7f]", " ", " ".join([first, *rest[-1:]]))
        return super().formatMessage(record)


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("arbor").setLevel(logging.INFO)
    logging.captureWarnings(True)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def take_over_libraries_logs() -> None:
    """Once imported, these write to the terminal by themselves."""
    for name in ("transformers", "huggingface_hub", "ray"):
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True
