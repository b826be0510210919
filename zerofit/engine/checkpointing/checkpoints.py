"""The engine's side of saving and loading: what goes into a rank's record, and what is done with it."""

import functools
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from zerofit.checkpoint.format import folders
from zerofit.checkpoint.format.manifest import Damaged
from zerofit.checkpoint.io.background import Background
from zerofit.checkpoint.io.removal import Lineage
from zerofit.checkpoint.loading import Load, LoadOptions, agree_on_folders
from zerofit.checkpoint.saving import Save, SaveOptions
from zerofit.checkpoint.state import random_state
from zerofit.checkpoint.state.hyperparameters import Hyperparameters
from zerofit.comm.link import Link
from zerofit.config.checkpoint import CheckpointConfig
from zerofit.config.mesh import TENSOR_AXES
from zerofit.engine.checkpointing.attachments import Attachments
from zerofit.engine.checkpointing.interruptions import Rewind, agree_on_rewind
from zerofit.engine.progress import Progress
from zerofit.errors import CheckpointError
from zerofit.integrations.hugging_face.export import describe
from zerofit.phases import Phases
from zerofit.zero.state.sharded_state import ShardedState

PathLike = str | os.PathLike[str]

_log = logging.getLogger("zerofit")


class Checkpoints:
    def __init__(
        self,
        state: ShardedState,
        link: Link,
        section: CheckpointConfig,
        progress: Progress,
        scheduler: Any,
        phases: Phases,
    ) -> None:
        self._state, self._section, self._progress, self._phases = state, section, progress, phases
        self._hyperparameters = Hyperparameters(state.optimizer.optimizer if state.optimizer else None, scheduler)
        self.background = Background(link, state.control)
        self._lineage = Lineage()
        self.attachments = Attachments(state)
        self._resumed: tuple[Path, int] | None = None
        self.note_whole_step()

    def leave_out_scheduler(self) -> None:
        """The script saves it from now on, so the learning rates go with the optimizer."""
        self._hyperparameters.scheduler = None

    def note_whole_step(self) -> None:
        """A save after an interruption goes back to here."""
        self._at_whole_step = self._moment()
        self._random_at_micro_step = self._at_whole_step["random"]

    def note_micro_step(self) -> None:
        self._random_at_micro_step = random_state.capture(self._state.device, self._state.rank)

    def _moment(self) -> dict[str, Any]:
        state = self._state
        return {"engine": self._progress.state_dict(), "random": random_state.capture(state.device, state.rank)}

    def save(
        self,
        directory: PathLike,
        tag: object = None,
        client_state: Any = None,
        *,
        save_latest: bool = True,
        exclude_frozen: bool = False,
        keep_last: int | None = None,
        background: bool | None = None,
    ) -> None:
        """The error of an earlier save in the background is raised afterwards, so that it does not cost this one."""
        section = self._section
        if keep_last is not None and (not isinstance(keep_last, int) or keep_last < 1):
            raise CheckpointError(f"keep_last is {keep_last!r}. Pass 1 or more, or None for the config's.")
        options = SaveOptions(
            Path(directory).expanduser().absolute(),
            f"global_step{self._progress.global_steps}" if tag is None else str(tag),
            save_latest,
            exclude_frozen or section.exclude_frozen_parameters,
            keep_last or section.keep_last,
            section.background if background is None else background,
        )
        earlier = self.background.take_error()
        self._save(options, client_state)
        if earlier:
            outcome = "is being saved" if options.background else "was saved"
            raise CheckpointError(
                f"{options.tag!r} {outcome}, but the save in the background before it failed. {earlier}"
            ) from earlier

    def _save(self, options: SaveOptions, client_state: Any) -> None:
        state, progress = self._state, self._progress
        self.attachments.warn_of_unclaimed("this save leaves out", "before saving")
        rewind = agree_on_rewind(state, progress, script_keeps_place=client_state is not None)
        if is_whole := rewind is not Rewind.STEP:
            moment = self._moment()
            if rewind is Rewind.MICRO_BATCH:
                moment["random"] = self._random_at_micro_step
            if progress.micro_steps or progress.awaits_step:
                moment["whole_step"] = self._at_whole_step
        else:
            moment = self._at_whole_step | {"engine": self._at_whole_step["engine"] | Progress.BETWEEN_STEPS}
            self._say(
                f"a step was interrupted, so this saves the run as it was after step {self._progress.global_steps}."
            )
        record: dict[str, Any] = moment | {
            "client_state": {} if client_state is None else client_state,
            "shard_size": self._state.mesh.shape.shard,
        }
        save = Save(state, describe, options, self._lineage)
        with self._phases.during("checkpoint"):
            save.begin(self._hyperparameters, record, self.attachments.states, with_gradients=is_whole)
            if options.background:
                self.background.finish(save)
            else:
                save.finish(state.control)

    def load(self, directory: PathLike, tag: object, options: LoadOptions | None, strict: bool) -> tuple[Any, Any]:
        """Without `options`, only the model."""
        self.background.wait()
        path, name = Path(directory).expanduser(), None if tag is None else str(tag)

        def check(files: ExitStack) -> Load | None:
            found = agree_on_folders(self._state.control, path, lambda: list(filter(None, [folders.find(path, name)])))
            if not found:
                return None
            self._refuse_to_undo_a_resume(found[0])
            what = options or LoadOptions(strict, False, False, False)
            return Load(self._state, self._hyperparameters, found[0], what, files)

        if not (load := self._load_despite_saves(path, check, options)):
            self._say(f"{path} has no checkpoint, so nothing was loaded.")
            return None, None
        if options:
            self._restore_randomness(load)
        return str(load.folder), load.record["client_state"]

    def _load_despite_saves(
        self, directory: Path, check: Callable[[ExitStack], Load | None], options: LoadOptions | None
    ) -> Load | None:
        def on_any_rank(has_changed: bool) -> bool:
            return not self._state.control.all_true("engine.load_checkpoint()", not has_changed)

        with ExitStack() as files:

            def attempt() -> Load | None:
                files.close()
                return check(files)

            if load := folders.read_despite_saves(directory, attempt, watches=not self._state.rank, agree=on_any_rank):
                self._apply(load, options)
                self._lineage.inherit(load.folder)
        return load

    def _restore_randomness(self, load: Load) -> None:
        if not load.record["random"]:  # an imported checkpoint has none
            return
        first_of_tensor_group = self._state.rank - self._state.mesh.index(TENSOR_AXES)
        random_state.restore(load.record["random"], self._state.device, first_of_tensor_group)

    def _refuse_to_undo_a_resume(self, folder: Path) -> None:
        directory, step = self._resumed or (None, None)
        if directory and step == self._progress.global_steps and not folder.resolve().is_relative_to(directory):
            raise CheckpointError(
                f"This run has just resumed from {directory}, and loading {folder} would undo that. If that is the "
                "run's starting point, load it only `if engine.global_steps == 0`."
            )

    def resume(self, directory: Path) -> None:
        """From the last checkpoint that is sound. To start afresh beside damaged ones would bury a run."""
        load = self._load_despite_saves(directory, functools.partial(self._last_sound, directory), LoadOptions())
        if not load:
            return
        self._resumed = directory.resolve(), self._progress.global_steps
        restore = functools.partial(self._restore_randomness, load)
        if load.record["engine"]["loaders"]:  # until then the script must draw what it drew in the first run
            self._progress.loaders.when_training_resumes = restore
        else:
            restore()
        self._say(f"resuming from {load.folder}, after step {self._progress.global_steps}.")

    def _last_sound(self, directory: Path, files: ExitStack) -> Load | None:
        problems = []
        for folder in agree_on_folders(self._state.control, directory, lambda: folders.to_resume_from(directory)):
            try:
                return Load(self._state, self._hyperparameters, folder, LoadOptions(), files)
            except Damaged as error:
                files.close()
                problems.append(str(error))
                self._say(f"PASSING OVER A DAMAGED CHECKPOINT. {error}")
        if problems:
            raise Damaged(
                f"No checkpoint in {directory} is sound. {problems[0]} Restore its files, or move the folder away to "
                "start afresh."
            )
        return None

    def check_can_save(self) -> None:
        """So that a run that could not be saved stops before it has cost anything."""
        self._hyperparameters.check_can_be_saved()

    def _apply(self, load: Load, options: LoadOptions | None) -> None:
        state, progress, saved = self._state, self._progress, load.record["engine"]
        scale = progress.scaler.scale_after_loading(saved["loss_scaler"])
        summed_over = load.record.get("shard_size", len(load.manifest.shards))
        load.apply(scale / saved["loss_scaler"]["scale"] * state.mesh.shape.shard / summed_over)
        progress.begin_step()
        progress.loaders.when_training_resumes = None
        if options:
            progress.load_state_dict(saved, with_gradients=options.optimizer and bool(state.optimizer))
            self.attachments.restore(load.attachments)
        self._at_whole_step = self._moment()
        if options and load.record["random"]:
            self._at_whole_step["random"] = load.record["random"]
        self._random_at_micro_step = self._at_whole_step["random"]
        if options and (whole_step := load.record.get("whole_step")):
            self._at_whole_step = whole_step
            if progress.awaits_step:
                self._go_back_until_step(load, whole_step)

    def _go_back_until_step(self, load: Load, whole_step: dict[str, Any]) -> None:
        """A script that begins with a batch makes the saved step again. One that calls `step` first goes on from it."""
        loaders, randomness = self._progress.loaders, load.record["random"]

        def go_on() -> None:
            loaders.load_state_dict(load.record["engine"]["loaders"])
            load.record["random"] = randomness
            self._restore_randomness(load)

        loaders.load_state_dict(whole_step["engine"]["loaders"])
        load.record["random"], self._progress.finish_loaded_step = whole_step["random"], go_on

    def _say(self, text: str) -> None:
        if not self._state.rank:
            _log.warning("zerofit: %s", text)
