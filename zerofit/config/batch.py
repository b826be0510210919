"""Global batch = micro-batch x accumulation x ranks: any two of the config's three keys give the third."""

from dataclasses import dataclass

from zerofit.errors import ConfigError

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@dataclass(frozen=True)
class BatchSizes:
    """`total` and `micro` are None for a config that names neither, as the script then makes the batches."""

    total: int | None
    micro: int | None
    accumulation: int


def resolve_batch(total: int | None, micro: int | None, accumulation: int | None, ranks: int) -> BatchSizes:
    if total is None:
        accumulation = accumulation or 1
        return BatchSizes(micro and micro * accumulation * ranks, micro, accumulation)

    known = {"micro-batch": micro, "accumulation": accumulation, "ranks": ranks}
    factors = " x ".join(f"{name} ({value})" for name, value in known.items() if value)
    product = (micro or 1) * (accumulation or 1) * ranks
    if micro and accumulation and total != product:
        raise ConfigError(
            f"train_batch_size ({total}) is not {factors} = {product}.\n"
            "Leave one of the three out and it will be worked out."
        )
    if total % product:
        nearest = [size for size in (total // product * product, (total // product + 1) * product) if size]
        raise ConfigError(
            f"train_batch_size ({total}) is not a multiple of {factors} = {product}.\n"
            f"Use {' or '.join(map(str, nearest))}."
        )
    if micro:
        return BatchSizes(total, micro, total // (micro * ranks))
    return BatchSizes(total, total // product, accumulation or 1)
