"""What a call of the model gives on a stage that is not the last."""

from typing import Any, NoReturn


class PastTheCut(Exception):
    """Ends a call of the model, or of `loss_fn`, when the rest is the work of later stages."""


def _stop(*_: Any) -> NoReturn:
    raise PastTheCut


class _Later:
    """All that is made from it is the same again, so `loss_fn` gets as far as another call of the model. To ask for
    its values ends `loss_fn`."""

    def _itself(self, *_args: Any, **_kwargs: Any) -> "_Later":
        return self

    __call__ = __getitem__ = __neg__ = __abs__ = __pow__ = __matmul__ = __rmatmul__ = _itself
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _itself
    __bool__ = __iter__ = item = tolist = numpy = _stop

    def __getattr__(self, name: str) -> "_Later":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    @classmethod
    def __torch_function__(cls, *_args: Any, **_kwargs: Any) -> "_Later":
        return LATER

    def __repr__(self) -> str:
        return "<made in the last pipeline stage>"


LATER = _Later()
