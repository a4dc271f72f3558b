"""The server's own log: one line for each event."""

import logging
import os
import re


class _OneLine(logging.Formatter):
    """Formats each log message as a single line. Only the traceback of a bug takes more lines."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        # Lines after the first quote a child process's log. Of those, only the last error will be kept.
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
    """Send libraries' logs through Arbor's handler, since on import they add handlers of their own."""
    for name in ("transformers", "huggingface_hub", "ray"):
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True
