"""What a call of the model gives on a stage that is not the last."""

import re
from typing import Any, NoReturn

# The last stage would draw numbers that this one does not, and they would no longer agree on a further call's input.
_IS_RANDOM = re.compile("rand|dropout|normal_?$|uniform|bernoulli|multinomial|gumbel|poisson|rrelu")


class PastTheCut(Exception):
    """Ends a call of the model, or of `loss_fn`, when the rest is the work of later stages."""


def _stop(*_: Any) -> NoReturn:
    raise PastTheCut


class _Later:
    """All that is made from it is the same again, so `loss_fn` gets as far as another call of the model. To ask for
    its values ends `loss_fn`."""

    def _itself(self, *_args: Any, **_kwargs: Any) -> Any:
        return self

    __call__ = __getitem__ = __setitem__ = __neg__ = __abs__ = __invert__ = __pow__ = __matmul__ = __rmatmul__ = _itself
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _itself
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __and__ = __rand__ = __or__ = __ror__ = _itself
    __bool__ = __iter__ = item = tolist = numpy = _stop
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> "_Later":
        if name.startswith("_"):
            raise AttributeError(name)
        return _stop() if _IS_RANDOM.search(name) else self

    @classmethod
    def __torch_function__(cls, function: Any, *_args: Any, **_kwargs: Any) -> "_Later":
        return _stop() if _IS_RANDOM.search(getattr(function, "__name__", "")) else LATER

    def __repr__(self) -> str:
        return "<made in the last pipeline stage>"


LATER = _Later()
