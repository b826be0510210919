"""What the training loop talks to."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch import Tensor, nn

from zerofit.checkpoint.export.from_engine import export_model
from zerofit.checkpoint.loading import LoadOptions
from zerofit.checkpoint.state.attachments import Stateful
from zerofit.config import BatchSizes, Config
from zerofit.engine import collectives
from zerofit.engine.batching import Batching
from zerofit.engine.blocks.changes import ModuleChanges
from zerofit.engine.checkpointing.autosave import Autosave, outlive_sigterm
from zerofit.engine.checkpointing.checkpoints import Checkpoints, PathLike
from zerofit.engine.data.loader import BatchPartition, ShardedLoader
from zerofit.engine.progress import Progress
from zerofit.engine.step import precision
from zerofit.engine.step.backward import BackwardPasses
from zerofit.engine.step.micro_batching import MicroBatching
from zerofit.engine.step.optimizer_step import OptimizerStep
from zerofit.engine.step.stage import refuse_outside_batch
from zerofit.engine.step.weighted import TRAIN
from zerofit.engine.step.whole_batch import WholeBatch, evaluating
from zerofit.errors import ConfigError, ZerofitError
from zerofit.integrations.hugging_face.export import describe
from zerofit.integrations.hugging_face.full_weights import hub_weights
from zerofit.integrations.hugging_face.merged_export import export_merged
from zerofit.phases import PHASES, Phase, Phases, Watcher
from zerofit.zero.freezing import freeze
from zerofit.zero.memory_report import MemoryReport, memory_report
from zerofit.zero.model import ShardedModel, StepResult, Weighting
from zerofit.zero.registry import Registry
from zerofit.zero.state.full_tensor import FullTensor
from zerofit.zero.state.offloader import KINDS
from zerofit.zero.state.shards import for_each_shard

LossFunction = Callable[["Engine", Any], Tensor | tuple[Tensor, Tensor | float]]
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _on_every_rank(method: _Method) -> _Method:
    call = f"engine.{method.__name__}()"

    @functools.wraps(method)
    def run(engine: "Engine", /, *args: Any, **kwargs: Any) -> Any:
        with engine._model().alone(call):
            return method(engine, *args, **kwargs)

    return cast(_Method, run)


class Engine(nn.Module):
    """Made by `zerofit.initialize`. An attribute that it lacks is looked up on `module`.

    It owns the sharded model, the counters, the loss scale and the checkpoints, until `destroy`. It decides when a
    micro-batch ends a step, and leaves all that is sharded to the model.
    """

    def __init__(
        self,
        model: ShardedModel,
        changes: ModuleChanges,
        config: Config,
        batch_sizes: BatchSizes,
        scaler: precision.LossScaler,
        lr_scheduler: Any,
    ) -> None:
        super().__init__()
        self.module = model.table.module
        self.training = self.module.training
        self.config = config
        self.monitor: Any = None
        self.device = model.world.device
        self.rank, self.world_size = model.world.rank, model.world.size
        self.data_parallel_rank, self.data_parallel_size = model.mesh.batch_index, model.mesh.shape.batches
        self.optimizer = model.updater.state.optimizer if model.updater else None
        self.lr_scheduler = lr_scheduler
        kernels = model.updater and model.updater.kernels
        self.kernels = kernels.name if kernels else "pytorch"

        self._live_model: ShardedModel | None = model
        self._changes = changes
        self._batching = Batching(config, batch_sizes, self.data_parallel_size)
        self._phases = Phases()
        self._scaler = scaler
        self._step = OptimizerStep(model, scaler, config.gradient_clipping) if model.updater else None
        self._progress = Progress(self._scaler, self._batching)
        self._live_passes: BackwardPasses | None = BackwardPasses(model, self._progress, self._phases, config)
        self._observers: dict[bool, list[Callable[[Engine], None]]] = {False: [], True: []}
        self._checkpoints = Checkpoints(
            model.state, model.world.link, config.checkpoint, self._progress, lr_scheduler, self._phases
        )
        # An engine that only evaluates, such as a reference model with the same config, has no run to save.
        saves = config.checkpoint.dir and model.updater
        self._autosave = Autosave(model.control, self.rank, config.checkpoint, self._checkpoints) if saves else None

    @property
    def global_steps(self) -> int:
        return self._progress.global_steps

    @property
    def global_samples(self) -> int:
        """The sum of the steps' batch sizes. It stays 0 if the config has none."""
        return self._progress.global_samples

    @property
    def skipped_steps(self) -> int:
        return self._progress.skipped_steps

    @property
    def step_loss(self) -> float | None:
        """The last step's loss, as the mean over its micro-batches and the ranks. None after a `loss.backward()`."""
        return self._progress.loss

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._model().weight_sync.refuse_if_offloaded("A forward pass")
        args, kwargs = precision.cast_inputs(self.config, (args, kwargs))
        autocast = precision.autocast(self.config, self.device)
        self._progress.has_run_forward |= torch.is_grad_enabled()
        with self._phases.during("forward"), self._model().running(), autocast:
            stage = self._changes.stage
            return stage.call_model(args, kwargs) if stage else self.module(*args, **kwargs)

    @_on_every_rank
    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Add the gradient of `loss`, divided by the accumulation steps unless `scale_wrt_gas` is false."""
        if self._batching.splitter and self.gradient_accumulation_steps() > 1:
            raise ConfigError(
                f'{self.config.source}: a micro-batch size of "auto" is for engine.train_batch(). For a loop that '
                "calls engine.backward(), write a number or leave the key out."
            )
        self._check_own_loop("engine.backward()")
        passes, weight = self._passes(), 1 / self._progress.accumulation if scale_wrt_gas else 1.0
        passes.begin()
        passes.run(loss, weight, passes.is_last(), retain_graph)
        passes.note_loss(loss, weight)
        return loss

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the loss scale. Its `backward()` does what `engine.backward(loss)` does."""
        self._check_own_loop("engine.scale()")
        return self._passes().scale(loss)

    @_on_every_rank
    def step(self) -> None:
        """Call it after every micro-batch. It updates the weights at each accumulation boundary."""
        self._check_own_loop("engine.step()")
        self._progress.before_step_call()
        if self.is_gradient_accumulation_boundary():
            self._update(self._passes().take_weighting())
        else:
            self._progress.micro_steps += 1
            self._progress.end_micro_step()
            self._checkpoints.note_micro_step()

    def train_batch(self, batch: Any, loss_fn: LossFunction) -> float:
        """One optimizer step on this rank's share of the global batch. Gives the mean loss over all ranks.

        `loss_fn(engine, micro_batch)` returns a mean loss, or `(loss, count)` to weight it by a count of tokens.
        """
        self._optimizer_step()
        weighting = self._whole(batch, loss_fn).train(self._passes(), self._progress)
        with self._model().alone(TRAIN):
            return self._update(weighting, is_whole_batch=True).mean_loss

    def eval_batch(self, batch: Any, loss_fn: LossFunction) -> float:
        """Call it on every rank. The same mean loss, in evaluation mode and with no gradient."""
        with evaluating(self):
            return self._whole(batch, loss_fn).evaluate(self._batching)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients so far. `step` does this itself."""
        self._passes().forget()
        self._model().reducer.clear()
        self._progress.note_zero_grad()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A hint that more backward passes come before the step. It never changes the result."""
        passes = self._passes()
        before, passes.syncs = passes.syncs, False
        try:
            yield
        finally:
            passes.syncs = before

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        return self._passes().is_boundary()

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Decide it yourself from now on; None goes back to counting micro-batches."""
        self._passes().boundary = is_boundary

    def get_global_grad_norm(self) -> float | None:
        """The norm of the last step's gradient, before clipping."""
        return self._progress.grad_norm

    @property
    def loss_scale(self) -> float:
        return self._scaler.scale

    def gradient_accumulation_steps(self) -> int:
        return self._batching.accumulation()

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batching.micro()

    def train_batch_size(self) -> int:
        return self._batching.total()

    def dataloader(
        self,
        dataset: Any,
        *,
        batch_size: int | None = None,
        shuffle: bool | None = None,
        seed: int = 0,
        drop_last: bool | None = None,
        repeat: bool = True,
        **options: Any,
    ) -> ShardedLoader:
        """This rank's micro-batches, on its device. Other options go to torch's DataLoader.

        In a pipeline, or where the micro-batch size is "auto", it gives this rank's whole share, for `train_batch`.
        """
        is_whole = self._batching.splitter or self._changes.stage
        size = batch_size or (self._batching.per_rank() if is_whole else self._batching.micro())
        if drop_last is None:
            drop_last = self.config.dataloader_drop_last is not False
        partition = BatchPartition(self.data_parallel_rank, self.data_parallel_size, size, drop_last, repeat)
        if self._autosave:
            options["worker_init_fn"] = functools.partial(outlive_sigterm, options.get("worker_init_fn"))
        loader = ShardedLoader(dataset, partition, self.device, shuffle=shuffle, seed=seed, **options)
        return self._progress.loaders.add(loader)

    @_on_every_rank
    def save_checkpoint(
        self,
        save_dir: PathLike,
        tag: str | int | None = None,
        client_state: Any = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        keep_last: int | None = None,
        background: bool | None = None,
    ) -> bool:
        """Call it on every rank. Saves the whole run as `save_dir/tag`, or raises on all ranks and changes nothing.

        The error of an earlier save in the background is raised after this one is made.
        """
        self._model().offloader.refuse("engine.save_checkpoint()")
        self._checkpoints.save(
            save_dir,
            tag,
            client_state,
            save_latest=save_latest,
            exclude_frozen=exclude_frozen_parameters,
            keep_last=keep_last,
            background=background,
        )
        return True

    def wait_for_checkpoint(self) -> None:
        """Returns when a save in the background is published, and raises if it failed."""
        self._checkpoints.background.wait()

    @_on_every_rank
    def load_checkpoint(
        self,
        load_dir: PathLike,
        tag: str | int | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, Any]:
        """Call it on every rank. Gives the checkpoint's path and `client_state`, or two Nones if there is none."""
        self._model().offloader.refuse("engine.load_checkpoint()")
        options = LoadOptions(load_module_strict, load_optimizer_states, load_lr_scheduler_states)
        path, client_state = self._checkpoints.load(
            load_dir, tag, None if load_module_only else options, load_module_strict
        )
        if path:
            self._passes().forget()  # their gradients have been replaced
        return path, client_state

    @_on_every_rank
    def export(
        self,
        directory: PathLike,
        *,
        dtype: torch.dtype | None = None,
        exclude_frozen_parameters: bool = False,
        merge_adapters: bool = False,
    ) -> None:
        """Call it on every rank. Rank 0 writes safetensors that `from_pretrained` or `load_state_dict` reads."""
        write = export_merged if merge_adapters else functools.partial(export_model, describe=describe)
        write(self._model().state, Path(directory).expanduser(), dtype, exclude_frozen_parameters)

    def gathered(self, *modules_or_parameters: nn.Module | Tensor | Iterable[Any]) -> AbstractContextManager[None]:
        """Full weights, all by default, for all ranks at once. Writes reach the shards and the master copy."""
        return self._model().state.gathered(modules_or_parameters or [self.module])

    @_on_every_rank
    def full_state_dict(self, *, rank0_only: bool = False) -> dict[str, Any]:
        """Call it on every rank. Full CPU tensors under the model's own names, from the master weights."""
        return self._model().state.full_state_dict(rank0_only=rank0_only)

    def full_weights(self, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """Iterate on every rank. Full weights under the names of an export, a block at a time, with LoRA merged."""
        weights = hub_weights(self._model().state, dtype)
        while True:
            with self._model().alone("engine.full_weights()"):  # not across the yield, where the user's code runs
                named = next(weights, None)
            if named is None:
                return
            yield named

    @_on_every_rank
    def full_tensor(self, parameter: Tensor | str, kind: str = "weight") -> Tensor | None:
        """Call it on every rank. A copy of the master "weight", the "gradient", or state such as "exp_avg".

        The gradient is the mean over the ranks so far in this step, unscaled and not clipped; None if there is none.
        """
        return FullTensor(self._model().state, parameter, kind, "engine.full_tensor()").read()

    @_on_every_rank
    def set_full_tensor(self, parameter: Tensor | str, kind: str, value: Tensor) -> None:
        """Call it on every rank. Replaces what `full_tensor` gives with rank 0's `value`."""
        FullTensor(self._model().state, parameter, kind, "engine.set_full_tensor()").write(value)

    @_on_every_rank
    def offload_states(self, include: Iterable[str] | str = KINDS) -> None:
        """Frees the device of "weights", "master", "gradients" and "optimizer", or some, until `reload_states`."""
        self._model().offloader.offload([include] if isinstance(include, str) else list(include))

    @_on_every_rank
    def reload_states(self) -> None:
        self._model().offloader.reload()

    def tokens_per_expert(self) -> dict[str, Tensor]:
        """Under expert parallelism, by layer: how many tokens this rank has sent to each expert in training so far."""
        return self._changes.experts.tokens_per_expert() if self._changes.experts else {}

    def memory_report(self) -> MemoryReport:
        return memory_report(self._model())

    @_on_every_rank
    def freeze_and_free(self, *modules_or_parameters: nn.Module | Tensor | Iterable[Any]) -> None:
        """Call it on every rank, between steps. Freezes them, and frees their optimizer state and gradients."""
        freeze(self._model(), modules_or_parameters)

    @_on_every_rank
    def for_each_shard(self, function: Callable[..., Any], *kinds: str, writes: Iterable[str] = ()) -> None:
        """Call it on every rank. Calls `function(shard, *values)` for this rank's part of each trainable parameter.

        `values` has a flat tensor for each kind: "weight", "gradient" or a companion. Name those that it changes.
        """
        model = self._model()
        with model.running():
            for_each_shard(model.state, function, kinds, [writes] if isinstance(writes, str) else [*writes])

    @_on_every_rank
    def add_companion(self, kind: str, *, dtype: torch.dtype | None = None, fill: float | None = None) -> None:
        """Call it on every rank. A value for each trainable weight, sharded and checkpointed; by default its copy."""
        self._model()
        self._checkpoints.attachments.add_per_parameter(kind, dtype, fill)

    @property
    def companions(self) -> tuple[str, ...]:
        return tuple(self._model().state.per_parameter)

    def add_state(self, name: str, stateful: Stateful) -> None:
        """Call it on every rank. Checkpoints hold its `state_dict()`, and it gets its part of one that was loaded."""
        self._checkpoints.attachments.add_state(name, stateful)

    @_on_every_rank
    def gather_from_ranks(self, value: Any, to: int | None = None) -> list[Any]:
        """Call it on every rank. Each rank's tensor or JSON value, by rank; with `to`, the other ranks get []."""
        return collectives.gather(self._model().world, self._model().control, value, to)

    @_on_every_rank
    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        """Call it on every rank."""
        return collectives.add_up(self._model().world, self._model().control, tensor)

    def add_step_observer(self, observer: Callable[["Engine"], None], *, before: bool = False) -> Callable[[], None]:
        """`observer(engine)` runs after each optimizer step, skipped ones included, or before it. Gives its remover."""
        self._observers[before].append(observer)
        removal = ExitStack()
        removal.callback(self._observers[before].remove, observer)
        return removal.close

    def watch_phases(self, watcher: Watcher, *phases: Phase) -> Callable[[], None]:
        """The context `watcher(phase)` is entered around each of these phases, or of all. Gives its remover."""
        model, removal = self._model(), ExitStack()
        for source in (self._phases, model.world.link.phases, model.tiers.phases):
            source.add(watcher, phases or PHASES, removal)
        return removal.close

    def destroy(self) -> None:
        """Call it on every rank. Frees memory, hooks and connections. At stage 3 the weights go with it."""
        model = self._live_model
        self._live_model = self._live_passes = self._step = None
        if not model:
            return
        with ExitStack() as exits:  # from the last line up, and all of them even if one raises
            if self._autosave:
                exits.callback(self._autosave.close)
            exits.callback(model.world.leave, model.number)
            exits.callback(Registry.of(model.world).close_model, model)
            exits.callback(self._changes.close)
            exits.callback(model.world.sequencer.autograd_pass.end_if_failed)
            if self.monitor:
                exits.callback(self.monitor.close)
            self._checkpoints.background.close()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
        return getattr(self.module, name)

    def __deepcopy__(self, _memo: Any) -> NoReturn:
        raise ZerofitError(
            "An engine cannot be copied, since it owns connections and shards. Copy engine.module, at stage 3 inside "
            "`with engine.gathered():`."
        )

    def _model(self) -> ShardedModel:
        if self._live_model is None:
            raise ZerofitError("This engine has been destroyed. Make a new one with zerofit.initialize.")
        return self._live_model

    def _optimizer_step(self) -> OptimizerStep:
        self._model()
        if not self._step:
            raise ZerofitError('This engine has no optimizer. Add "optimizer" to the config, or pass `optimizer=`.')
        return self._step

    def _check_own_loop(self, call: str) -> None:
        self._optimizer_step()
        if self._changes.stage:
            refuse_outside_batch(call)

    def _whole(self, batch: Any, loss_fn: LossFunction) -> WholeBatch:
        return WholeBatch(self._model(), self._changes.stage, self._phases, batch, functools.partial(loss_fn, self))

    def _passes(self) -> BackwardPasses:
        self._model()
        assert self._live_passes
        return self._live_passes

    def _update(self, weighting: Weighting, *, is_whole_batch: bool = False) -> StepResult:
        loss_is_known = self._passes().losses_are_known
        self._passes().forget()
        model, before = self._model(), list(self._observers[True])
        weighted = model.weighted(weighting, is_observed=is_whole_batch and bool(before))
        with self._phases.during("update"), model.running(), weighted:
            for observer in before:
                observer(self)
            result = self._optimizer_step().run(weighting)
        self._checkpoints.attachments.after_update()
        self._progress.begin_step()
        self._progress.grad_norm, self._progress.loss = result.norm, result.mean_loss if loss_is_known else None
        self._progress.count_step(skipped=result.skipped)
        # A plateau scheduler needs a metric, so it is the user who steps it.
        on_plateau = isinstance(self.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if self.lr_scheduler is not None and not result.skipped and not on_plateau:
            self.lr_scheduler.step()
        self._checkpoints.note_whole_step()
        if result.hook_error:
            raise result.hook_error
        with model.running():
            for observer in list(self._observers[False]):
                observer(self)
        if self._autosave:
            self._autosave.after_step(self.global_steps)
        return result


class Insides(NamedTuple):
    model: ShardedModel
    changes: ModuleChanges
    splitter: MicroBatching | None
    checkpoints: Checkpoints
    progress: Progress


def insides_of(engine: Engine) -> Insides:
    """For the code in this package that measures or adapts an engine."""
    return Insides(engine._model(), engine._changes, engine._batching.splitter, engine._checkpoints, engine._progress)
