"""Structured logs: one JSON object on each line of standard error."""

from __future__ import annotations

import datetime
import json
import logging


def log_as_json(level: str, ordinal: int) -> None:
    class Formatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
            entry = {
                "timestamp": moment.isoformat(timespec="milliseconds"),
                "severity": record.levelname.lower(),
                "shard": ordinal,
                "message": record.getMessage(),
            }
            if record.exc_info:
                entry["exception"] = self.formatException(record.exc_info)
            return json.dumps(entry)

    handler = logging.StreamHandler()
    handler.setFormatter(Formatter())
    logging.basicConfig(level=level.upper(), handlers=[handler])
