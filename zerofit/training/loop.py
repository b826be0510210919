"""`zerofit.fit`."""

import logging
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch.utils.data import IterableDataset

from zerofit.engine import Engine
from zerofit.errors import ZerofitError
from zerofit.training.evaluation import LossFunction, evaluate
from zerofit.training.progress import ProgressDisplay
from zerofit.training.run import Callback, Run, check_callbacks

_log = logging.getLogger("zerofit")
# So that a second call goes on where the first stopped, and a checkpoint in between holds that place.
_loaders: weakref.WeakKeyDictionary[Engine, Any] = weakref.WeakKeyDictionary()


def fit(
    engine: Engine,
    dataset: Any,
    loss_fn: LossFunction,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    eval_dataset: Any = None,
    eval_fn: LossFunction | None = None,
    eval_every: int | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    **loader_options: Any,
) -> Run:
    """Call it on every rank. Trains until the engine has made `steps` steps or `epochs` passes in all, so the same
    call finishes a run that was resumed. The config's `checkpoint` section says when to save.

    Args:
        loss_fn: As for `engine.train_batch`.
        eval_fn: As for `evaluate`; by default `loss_fn`.
        eval_every: Steps from one evaluation to the next. There is always one at the end.
        progress: Whether rank 0 shows how far the run is.
        loader_options: For `engine.dataloader`, such as `seed`, `collate_fn` and `num_workers`.
    """
    _check_arguments(engine, {"steps": steps, "epochs": epochs, "eval_every": eval_every}, loader_options)
    if eval_dataset is None and (eval_fn or eval_every):
        raise ZerofitError("`eval_fn` and `eval_every` need data to evaluate on. Pass `eval_dataset=`.")
    if hasattr(eval_dataset, "__len__") and not len(eval_dataset):
        raise ZerofitError("`eval_dataset` has 0 samples. Check its path, and any filter on it.")
    check_callbacks(callbacks := list(callbacks))
    loader = _loader_for(engine, dataset, loader_options)
    run = Run(engine, steps or _steps_until(engine, loader, epochs or 0), loader.epoch)
    with ExitStack() as exits:
        loop = _Loop(run, callbacks, exits.enter_context(ProgressDisplay(run, shown=progress)), eval_every)
        if eval_dataset is not None:
            loop.evaluate = lambda: evaluate(engine, eval_dataset, eval_fn or loss_fn, **loader_options)
        loop.start(is_past=run.step > steps if steps else (loader.epoch, _position_of(loader)) > (epochs or 0, 0))
        exits.callback(engine.add_step_observer(loop.after_update))  # after any that the callbacks have added
        loop.train(loader, loss_fn, epochs)
    return run


def _check_arguments(engine: Engine, counts: dict[str, int | None], loader_options: dict[str, Any]) -> None:
    if not isinstance(engine, Engine):
        raise ZerofitError(f"fit needs what zerofit.initialize returns, but got a {type(engine).__name__}.")
    if (counts["steps"] is None) == (counts["epochs"] is None):
        raise ZerofitError("fit needs one duration. Pass `steps=` or `epochs=`.")
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < 1):
            raise ZerofitError(f"`{name}` is {count!r}. Use a whole number, 1 or more.")
    if given := [name for name in ("batch_size", "repeat") if name in loader_options]:
        raise ZerofitError(f"fit sets `{given[0]}` itself. The config's train_batch_size is the size of a step.")


def _loader_for(engine: Engine, dataset: Any, options: dict[str, Any]) -> Any:
    earlier = _loaders.pop(engine, None)
    place = earlier.state_dict() if earlier is not None and earlier.dataset is dataset else None
    del earlier  # a checkpoint knows a loader by its number among the living
    share = engine.train_batch_size() // engine.data_parallel_size
    options = {"drop_last": bool(engine.config.dataloader_drop_last)} | options
    loader = _loaders[engine] = engine.dataloader(dataset, batch_size=share, repeat=False, **options)
    if place:
        loader.return_to(place)
    return loader


def _position_of(loader: Any) -> int:
    return int(loader.state_dict()["position"])


def _steps_until(engine: Engine, loader: Any, epochs: int) -> int | None:
    if isinstance(loader.dataset, IterableDataset):
        return None
    left = (epochs - loader.epoch - 1) * len(loader) + loader.batches_left()
    return engine.global_steps + (left if loader.epoch < epochs else 0)


class _Loop:
    def __init__(self, run: Run, callbacks: list[Callback], display: ProgressDisplay, eval_every: int | None) -> None:
        self._run, self._engine, self._callbacks = run, run.engine, callbacks
        self._display, self._eval_every = display, eval_every
        self.evaluate: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {"evaluations": self._run.evaluations, "stopped_at": self._run.is_stopping and self._run.total_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._run.evaluations = state["evaluations"]
        # A run that was stopped early stays so, unless it is given another duration.
        self._run.is_stopping = state["stopped_at"] is not False and state["stopped_at"] == self._run.total_steps

    def start(self, *, is_past: bool) -> None:
        """If the run has gone past this call's end, a checkpoint's states are those of a later call."""
        seen: Counter[str] = Counter()
        named = [("fit", self), *((type(callback).__name__, callback) for callback in self._callbacks)]
        for name, owner in () if is_past else named:
            seen[name] += 1
            if hasattr(owner, "state_dict"):
                self._engine.add_state(name if seen[name] == 1 else f"{name} {seen[name]}", owner)  # type: ignore[arg-type]
        for callback in self._callbacks:
            callback.on_start(self._run)
        self._agree_on_stopping()

    def _agree_on_stopping(self) -> None:
        if self._callbacks:  # a plain value stays on the host, where reading a tensor would wait for the update
            self._run.is_stopping = any(self._engine.gather_from_ranks(bool(self._run.is_stopping)))

    def _is_over(self) -> bool:
        run = self._run
        return run.is_stopping or (run.total_steps is not None and run.step >= run.total_steps)

    def train(self, loader: Any, loss_fn: LossFunction, epochs: int | None) -> None:
        run, engine, first_step = self._run, self._engine, self._run.step
        if not engine.module.training:  # as Hugging Face loads a model
            engine.train()
        while not self._is_over() and (epochs is None or loader.epoch < epochs):
            run.epoch, before, was_at_start = loader.epoch, run.step, not _position_of(loader)
            for batch in loader:
                for callback in self._callbacks if batch is not None else ():
                    if (batch := callback.on_batch(run, batch)) is None:
                        raise ZerofitError(f"{type(callback).__name__}.on_batch returned None. Return the batch.")
                engine.train_batch(batch, loss_fn)
                if self._is_over():
                    break
            if was_at_start and run.step == before:
                raise ZerofitError(
                    "The dataset gave no batch. A stream must have samples, and start again at each pass."
                )
        self._finish(has_trained=run.step > first_step)

    def after_update(self, _engine: Engine) -> None:
        """As a step observer, so that a checkpoint of this step holds what the callbacks did."""
        run = self._run
        for callback in self._callbacks:
            callback.on_step(run)
        self._display.show_step()
        if self._eval_every and not run.step % self._eval_every:
            self._evaluate_once()
        self._agree_on_stopping()

    def _evaluate_once(self) -> None:
        run = self._run
        if not self.evaluate or (run.evaluations and run.evaluations[-1]["step"] == run.step):
            return
        with ExitStack() as exits:
            for callback in self._callbacks:
                exits.enter_context(callback.around_evaluation(run))
            metrics = self.evaluate()
        run.evaluations.append({"step": run.step} | metrics)
        self._engine.monitor.log({f"eval/{name}": value for name, value in metrics.items()})
        self._display.show_evaluation(metrics)
        for callback in self._callbacks:
            callback.on_evaluation(run, metrics)

    def _finish(self, *, has_trained: bool) -> None:
        if not has_trained and not self._engine.rank:
            _log.warning(
                "zerofit: fit made no step: the run is at its end, step %d. Durations count from 0.", self._run.step
            )
        section, run = self._engine.config.checkpoint, self._run
        folder = section.dir if has_trained else None
        is_saved = section.every_steps and not run.step % section.every_steps
        if folder and not is_saved and (self.evaluate or self._callbacks):
            self._engine.save_checkpoint(folder)  # an error in what follows must not cost the last steps
        self._evaluate_once()
        for callback in self._callbacks:
            callback.on_end(run)
        if folder:
            self._engine.save_checkpoint(folder)
        self._engine.wait_for_checkpoint()
