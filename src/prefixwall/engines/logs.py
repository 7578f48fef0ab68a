"""Makes PrefixWall's log lines visible in processes whose logging vLLM has set up."""

import logging
import sys


def show_logs() -> None:
    logger = logging.getLogger("prefixwall")
    if not logger.handlers:
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(
            logging.Formatter("%(levelname)s %(asctime)s [PrefixWall] %(message)s")
        )
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    # A dictConfig that disables existing loggers may have run since.
    logger.disabled = False
