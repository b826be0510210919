"""The `compile` section."""

from typing import Any, Literal

from pydantic import Field

from zerofit.config.section import Section, hint

_OUTSIDE = "Communication stays outside the compiled graphs."
_MEMORY = "activation_checkpointing and the offload sections save memory, with or without compiling."


class CompileConfig(Section):
    enabled: bool = Field(True, description="Compile each block with `torch.compile`.")
    disable: bool = Field(False, description="The opposite of `enabled`, as some files spell it.")
    backend: str = Field("inductor", description="`torch.compile`'s backend.")
    # CUDA graphs need weights at fixed addresses, which gathered ones do not have.
    mode: Literal["default", "max-autotune-no-cudagraphs"] | None = Field(
        None, description="`torch.compile`'s mode: `default` or `max-autotune-no-cudagraphs`."
    )
    dynamic: bool | None = Field(None, description="Whether shapes vary; by default torch finds out.")
    deepcompile: Any = hint(_OUTSIDE)
    passes: Any = hint(_OUTSIDE)
    autoep_non_moe: Any = hint(_OUTSIDE)
    double_buffer: Any = hint(_OUTSIDE)
    symmetric_memory: Any = hint(_OUTSIDE)
    debug_log: Any = hint(_OUTSIDE)
    sync_before_reduce: Any = hint(_OUTSIDE)
    sync_after_reduce: Any = hint(_OUTSIDE)
    sync_before_allgather: Any = hint(_OUTSIDE)
    sync_after_allgather: Any = hint(_OUTSIDE)
    free_activation: Any = hint(_MEMORY)
    free_activation_threshold: Any = hint(_MEMORY)
    offload_activation: Any = hint(_MEMORY)
    offload_activation_pin_memory: Any = hint(_MEMORY)
    offload_opt_states: Any = hint(_MEMORY)
    offload_parameters: Any = hint(_MEMORY)
    keep_int_input_tensors: Any = hint(_MEMORY)
    keep_all_input_tensors: Any = hint(_MEMORY)

    @property
    def is_on(self) -> bool:
        return self.enabled and not self.disable
