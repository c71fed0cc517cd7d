"""The slow stages of a start report here, as debug messages. Nothing shows unless a command asks for them."""

import logging

COMPILING = "Compiling the CPU kernels"
LOADING = "Loading the weights"

log = logging.getLogger("tokenloom_progress")
