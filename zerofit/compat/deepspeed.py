"""DeepSpeed's names, over zerofit's engine: `from zerofit.compat import deepspeed`. surface.py lists them."""

import sys
from typing import TYPE_CHECKING, Any

from zerofit.compat import alias

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


__path__: list[str] = []
alias.populate(sys.modules[__name__], "")
alias.serve(__name__)
