"""One JSON object a line on standard error, with secrets masked."""

import logging
import sys
from contextlib import suppress
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from workcell._server.masking import Masker, mask_well_known_keys

log = structlog.get_logger()


class _Logger(structlog.WriteLogger):
    def msg(self, message: str) -> None:
        """A log on a full disk must not fail the call that would make room there."""
        with suppress(OSError):
            super().msg(message)

    debug = info = warning = error = critical = msg


def configure_logging(level: str, masker: Masker) -> None:
    def mask(_logger: Any, _method: str, entry: EventDict) -> EventDict:
        return {
            key: value
            if isinstance(value, int | float | None)
            else mask_well_known_keys(masker.text(str(value)))
            for key, value in entry.items()
        }

    render: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        mask,
        structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=render,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _Logger(sys.stderr),
        cache_logger_on_first_use=True,
    )
    libraries = logging.StreamHandler(sys.stderr)
    libraries.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render]
        )
    )
    logging.basicConfig(level=logging.WARNING, handlers=[libraries], force=True)
