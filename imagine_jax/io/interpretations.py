"""Log records for the choices that a reader makes where a file has several possible meanings."""

import logging

_log = logging.getLogger(__name__)


def report_interpretation(source: object, interpretation: str) -> None:
    """Log how the file `source` was read.

    The command line prints each distinct `interpretation` once, with its first `source`. The text
    must therefore contain no path or per-file statistic, and must name any overriding flag.
    """
    _log.info("%s: %s", source, interpretation)
