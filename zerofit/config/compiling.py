"""The `compile` section."""

from typing import Any, Literal

from pydantic import Field

from zerofit.config.section import Section, hint


class CompileConfig(Section):
    enabled: bool = Field(True, description="Compile each block with `torch.compile`.")
    disable: bool = Field(False, description="The opposite of `enabled`, as some files spell it.")
    backend: str = Field("inductor", description="`torch.compile`'s backend.")
    # CUDA graphs need weights at fixed addresses, which gathered ones do not have.
    mode: Literal["default", "max-autotune-no-cudagraphs"] | None = Field(
        None, description="`torch.compile`'s mode: `default` or `max-autotune-no-cudagraphs`."
    )
    dynamic: bool | None = Field(None, description="Whether shapes vary; by default torch finds out.")
    deepcompile: Any = hint("Communication stays outside the compiled graphs.")

    @property
    def is_on(self) -> bool:
        return self.enabled and not self.disable
