"""The `checkpoint` section."""

from typing import Any

from pydantic import Field, model_validator

from zerofit.config.section import BadKey, Count, Section, hint

_ONE_WRITER = "Each rank streams its own share; `background` takes that off the training loop."


class CheckpointConfig(Section):
    dir: str | None = Field(
        None, min_length=1, description="Save here on SIGTERM or SIGUSR1, and as the keys below say."
    )
    every_steps: Count | None = Field(None, description="Save after this many optimizer steps.")
    auto_resume: bool = Field(False, description="`initialize` loads the last sound checkpoint in `dir`, if any.")
    keep_last: Count | None = Field(None, description="Remove older checkpoints than this many. By default all stay.")
    background: bool = Field(False, description="Copy the state to host memory, and write it while training goes on.")
    exclude_frozen_parameters: bool = Field(False, description="Save only a checksum of each frozen weight.")

    tag_validation: Any = hint("Ranks must always pass the same tag.")
    load_universal: Any = hint("Every checkpoint loads on any number of ranks.")
    use_node_local_storage: Any = hint("Hosts with no common file system are noticed.")
    parallel_write: Any = hint(_ONE_WRITER)
    writer: Any = hint(_ONE_WRITER)
    checkpoint_serialization: Any = hint(_ONE_WRITER)

    @model_validator(mode="after")
    def _automatic_needs_a_folder(self) -> "CheckpointConfig":
        for key in ("every_steps", "auto_resume"):
            if getattr(self, key) and not self.dir and "dir" not in self.unfilled:
                raise BadKey(key, getattr(self, key), 'Add "dir" beside it.')
        return self
