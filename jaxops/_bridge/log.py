"""The library's logger, which speaks only at DEBUG."""

import logging

logger = logging.getLogger("jaxops")
