"""The GPUs that the planner knows, by their makers' nominal figures, and a user's file of such figures."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import pydantic

from zerofit.config.loading import read_settings
from zerofit.errors import ConfigError

Figure = Annotated[float, pydantic.Field(ge=1e-3, le=1e6)]
Family = Literal["a100", "h100"]
USUAL_GPUS_PER_NODE = 8


class Gpu(pydantic.BaseModel, extra="forbid", frozen=True):
    memory_gib: Figure
    tflops: Figure
    """Dense, in 16 bits."""
    fp32_tflops: Figure
    memory_gb_per_s: Figure
    link_gb_per_s: Figure
    """To the other GPUs of its host, in one direction."""
    like: Family = "a100"
    """The measured card whose kernels come about as close to their peak."""


def _gpu(*figures: float, like: Family = "a100") -> Gpu:
    return Gpu(**dict(zip(Gpu.model_fields, figures, strict=False)), like=like)


_PCIE = 25
GPUS = {
    "b200-180gb": _gpu(179, 2250, 75, 7700, 900, like="h100"),
    "h200-141gb": _gpu(140, 989, 67, 4800, 450, like="h100"),
    "h100-80gb": _gpu(80, 989, 67, 3350, 450, like="h100"),
    "a100-80gb": _gpu(80, 312, 19.5, 2039, 300),
    "a100-40gb": _gpu(40, 312, 19.5, 1555, 300),
    "l40s-48gb": _gpu(45, 362, 91.6, 864, _PCIE, like="h100"),
    "a6000-48gb": _gpu(48, 155, 38.7, 768, _PCIE),
    "a10-24gb": _gpu(22.5, 125, 31.2, 600, _PCIE),
    "l4-24gb": _gpu(22.5, 121, 30.3, 300, _PCIE, like="h100"),
    "rtx4090-24gb": _gpu(24, 165, 82.6, 1008, _PCIE),
    "rtx3090-24gb": _gpu(24, 71, 35.6, 936, _PCIE),
}


class Hardware(NamedTuple):
    gpu: Gpu
    per_host: int
    network: float
    """Bytes in a second from one host to the others."""


def find_gpu(name: str) -> Gpu:
    if gpu := GPUS.get(name.strip().lower()):
        return gpu
    keys = ", ".join(Gpu.model_fields)
    if not (path := Path(name).expanduser()).is_file():
        raise ConfigError(f"--device {name} is neither a file with {keys}, nor one of {', '.join(GPUS)}.")
    try:
        return Gpu.model_validate(read_settings(path))
    except pydantic.ValidationError as error:
        faults = "; ".join(f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors()[:10])
        raise ConfigError(f"{path}: {faults}. A GPU's file has {keys}.") from None
