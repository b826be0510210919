"""The line that `steps_per_print` asks for."""

from zerofit.engine import Engine


def print_progress(engine: Engine) -> None:
    every = engine.config.steps_per_print
    if engine.rank or not every or engine.global_steps % every or not engine.optimizer:
        return
    rate = float(engine.optimizer.param_groups[0]["lr"])
    line = f"step {engine.global_steps}: lr {rate:.3g}, gradient norm {engine.get_global_grad_norm():.4g}"
    if engine.loss_scale != 1 or engine.skipped_steps:
        line += f", loss scale {engine.loss_scale:g}, {engine.skipped_steps} skipped"
    print(line, flush=True)
