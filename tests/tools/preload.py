"""For the process that ranks are forked from: the layer, and then the imports that take seconds."""

import zerofit.compat

zerofit.compat.install()

import lightning  # noqa: E402, F401
from trl import SFTTrainer  # noqa: E402, F401
