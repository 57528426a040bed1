"""The log: one JSON object a line, on standard error."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from treevault_app.server.projects.tokens import without_secrets

log = logging.getLogger("treevault.server")


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return without_secrets(json.dumps(line))


class _NoRepeats(logging.Filter):
    """Drops uvicorn's error about a reply that we broke off. The request's line has the cause."""

    def filter(self, record: logging.LogRecord) -> bool:
        return record.msg != "ASGI callable returned without completing response."


def log_config(level: str) -> dict[str, Any]:
    ours = {"level": level.upper()}
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"json": {"()": JsonLines}},
        "handlers": {
            "stderr": {"class": "logging.StreamHandler", "formatter": "json", "filters": ["new"]}
        },
        "filters": {"new": {"()": _NoRepeats}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {"treevault": ours, "treevault_app": ours, "uvicorn.error": ours},
    }
