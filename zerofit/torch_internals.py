"""torch's functions and attributes that are private or depend on its version, so that an upgrade starts here.

docs/architecture.md lists the undocumented behaviour that other files rely on.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch, _pytree

SavedTensorHooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
tree_leaves = _pytree.tree_leaves

# torch 2.13 renamed these two.
all_gather_flat = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


unguarded: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunctionSubclass
"""Inside, tensor subclasses do not see what is done to them."""

version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
"""How often the tensor was changed in place, as far as autograd knows."""

CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # torch 2.11 cannot


def swap_memory(one: Any, other: torch.UntypedStorage) -> None:
    """Of two storages, one of which is empty. Their tensors stay with them."""
    one._swap_data_ptr_(other)


def unseen_by_modes() -> AbstractContextManager[None]:
    return torch._C._DisableTorchDispatch()


def is_scripted(module: torch.nn.Module) -> bool:
    """TorchScript is being removed: torch 2.16 has this class, but no `torch.jit.script`."""
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def members_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The very dicts of its own parameters and its children. TorchScript has none, and cannot change them."""
    return ({}, {}) if is_scripted(module) else (module._parameters, module._modules)


def forward_hooks_of(module: torch.nn.Module) -> Collection[Any]:
    return module._forward_hooks.values()


def persistent_buffers(model: torch.nn.Module) -> Iterator[str]:
    """The names of those in its state_dict, without calling that."""
    for name, _ in model.named_buffers():
        path, _, attribute = name.rpartition(".")
        if attribute not in model.get_submodule(path)._non_persistent_buffers_set:
            yield name


def allocates_outputs(operation: Any) -> bool:
    """False for a view, and for an operation in place."""
    return all(result.alias_info is None for result in operation._schema.returns)


def fake_tensors() -> Any:
    """A mode in which new tensors have a shape and a device, and no memory. Its import takes seconds."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def real_tensors() -> Any:
    """Suspends that mode."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    return unset_fake_temporarily()


def is_fake(tensor: torch.Tensor) -> bool:
    from torch._subclasses.fake_tensor import FakeTensor

    return isinstance(tensor, FakeTensor)


def dtensors() -> Any:
    """Its import takes a second, which a run without tensor parallelism is spared."""
    import torch.distributed.tensor

    return torch.distributed.tensor


def storage_id(tensor: torch.Tensor) -> int | None:
    try:
        return torch._C._storage_id(tensor)  # type: ignore[attr-defined]
    except NotImplementedError:  # it has none, as a sparse tensor
        return None


def holders_of(tensor: torch.Tensor) -> int:
    """One for its Python object, and one for each reference inside torch, such as a graph's."""
    return int(tensor._use_count())  # type: ignore[attr-defined]


def is_held_inside_torch(parameter: torch.Tensor) -> bool:
    """Whether anything but its Python object and its gradient's accumulator refers to it, as a traced module does."""
    if holders_of(parameter) == 1:
        return False
    # The accumulator lives only as long as some graph, so make sure that it is among the holders.
    edge = torch.autograd.graph.get_gradient_edge(parameter) if parameter.requires_grad else None
    return holders_of(parameter) > (2 if edge else 1)


def storage_users(tensor: torch.Tensor) -> int:
    """A count that goes up by one for each further tensor that shares this one's storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def shares_storage(tensor: torch.Tensor) -> bool:
    return storage_users(tensor) > _ALONE


_ALONE = storage_users(torch.empty(1, device="cpu"))


def keeping_versions(tensors: list[torch.Tensor]) -> AbstractContextManager[None]:
    """Autograd does not learn of writes to them inside."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's meaning is its strided memory and nothing else."""
    dispatches = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return tensor.layout is torch.strided and not (dispatches or tensor.is_quantized or tensor.is_nested)


def plain_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The plain tensors that a subclass wraps, each under the suffix for its name. Empty if they are not known."""
    if is_plain(tensor):
        return {"": tensor}
    with unguarded():
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    inner = {name: each for name in names if isinstance(each := getattr(tensor, name), torch.Tensor)}  # not a mesh
    return {f".{name}{suffix}": part for name in inner for suffix, part in plain_parts(inner[name]).items()}


def tensor_without_memory(cls: type[Any], like: torch.Tensor, device: torch.device) -> Any:
    geometry = like.shape, like.stride(), like.storage_offset()
    return torch.Tensor._make_wrapper_subclass(cls, *geometry, dtype=like.dtype, device=device)


def arguments_by_name(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in operation._schema.arguments), args, strict=False)) | kwargs


def written_by(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors among an operator's arguments that it changes."""
    parameters, given = operation._schema.arguments, arguments_by_name(operation, args, kwargs)
    return tree_leaves([given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write])


no_torch_function = torch._C._disabled_torch_function_impl


def innermost_saved_tensor_hooks() -> SavedTensorHooks | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_autocast_on() -> bool:
    """For any kind of device."""
    return torch._C._is_any_autocast_enabled()


def saved_tensor_hooks_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def before_compiling(callback: Callable[[Any], None]) -> None:
    """It runs before torch.compile looks at any tensor, until torch.compiler.reset()."""
    from torch._dynamo.callback import callback_handler

    if callback not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(callback)


def inside_autograd() -> bool:
    """Whether autograd is running a backward pass, and the caller is one of its nodes or hooks."""
    return torch._C._current_graph_task_id() != -1


def is_in_forward_of_a_function() -> bool:
    """Of an autograd.Function, such as a reentrant checkpoint. Unlike no_grad, that turns forward-mode AD off too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_about_to_accumulate(accumulator: torch.autograd.graph.Node | None = None) -> bool:
    """Whether a leaf's gradient is for its `.grad`. In a hook on it, which torch.autograd.grad runs too, no node is
    needed."""
    try:
        return bool(torch._C._will_engine_execute_node(accumulator or torch._C._current_autograd_node()))
    except RuntimeError:  # its answer for what torch.autograd.grad was asked for
        return False


def is_asked_for(accumulator: torch.autograd.graph.Node) -> bool:
    """Whether the running pass is a torch.autograd.grad that has this node's leaf among its inputs."""
    try:
        torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:
        return True
    return False


def is_whole_backward() -> bool:
    """Whether the running pass goes to every leaf, as one without `inputs` does."""
    return bool(torch.autograd._is_checkpoint_valid())


def is_graph_retained() -> bool:
    """By the running backward pass."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


@contextmanager
def without_hooks(leaves: Iterable[torch.Tensor]) -> Iterator[None]:
    """Those from `register_hook`, which torch.autograd.grad would run."""
    with unguarded():
        tables = [(table, dict(table)) for leaf in leaves if (table := leaf._backward_hooks)]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def nodes_after_checkpoint() -> list[torch.autograd.graph.Node]:
    """At the end of a reentrant checkpoint's own backward pass: the nodes that the pass around it will run next."""
    node = torch._C._current_autograd_node()
    is_checkpoint = node is not None and "Checkpoint" in node.name()
    return [following for following, _ in node.next_functions if following] if is_checkpoint else []


def after_autograd(callback: Callable[[], None]) -> None:
    """Run the callback when the innermost running backward pass ends without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which a thread creates them."""
    return torch.autograd._get_sequence_nr()


def node_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


def step_hooks(optimizer: torch.optim.Optimizer | None) -> tuple[dict[int, Any], dict[int, Any]]:
    """The very tables of its pre-hooks and post-hooks, or of those for all optimizers."""
    if optimizer is None:
        return _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def has_replaced_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether something other than one of torch's schedulers has assigned to `optimizer.step`."""
    step: Any = vars(optimizer).get("step")
    if not hasattr(step, "_wrapped_by_lr_sched") or hasattr(step.__wrapped__, "_wrapped_by_lr_sched"):
        return step is not None
    return inspect.unwrap(step) is not inspect.unwrap(type(optimizer).step)


@contextmanager
def wrapping_step(optimizer: torch.optim.Optimizer, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper(step, ...)` runs for `optimizer.step(...)`. It passes for a scheduler's, so none is put around it."""
    attributes, inner = vars(optimizer), optimizer.step
    before = attributes.get("step")

    @functools.wraps(type(optimizer).step)
    def step(*args: Any, **kwargs: Any) -> Any:
        attributes["_opt_called"] = True
        return wrapper(inner, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    attributes["step"] = step
    try:
        yield
    finally:
        if attributes.get("step") is step:
            del attributes["step"]
            attributes.update({"step": before} if before else {})


def norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors))


def scale_all(tensors: list[torch.Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)


def slip_in_function_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    """Under those that `with` blocks will take off the top, and over `set_default_device`'s, which must be lowest."""
    modes = torch.overrides._get_current_function_mode_stack()
    modes.insert(sum(hasattr(each, "old_device") for each in modes), mode)
    _set_function_modes(modes)


def take_out_function_mode(mode: torch.overrides.TorchFunctionMode) -> bool:
    """Gives whether this thread had it."""
    modes = torch.overrides._get_current_function_mode_stack()
    _set_function_modes([each for each in modes if each is not mode])
    return mode in modes


def _set_function_modes(modes: list[torch.overrides.TorchFunctionMode]) -> None:
    while torch._C._len_torch_function_stack():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def keep_in_order(operator_definition: Any) -> None:
    """A compiler neither reorders nor drops the calls of this custom operator."""
    operator_definition.register_effect(torch._library.effects.EffectType.ORDERED)


def observe_collectives(observers: Mapping[str, Callable[[Any], None]]) -> Callable[[], None]:
    """Before each c10d operator, its observer gets the process group. Gives the function that ends this."""
    # Every call passes this dispatch key, whatever its device and its mode, and these operators have no use for it.
    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(function: Any, at: int, observer: Callable[[Any], None], keys: Any, *args: Any, **kwargs: Any) -> Any:
        observer(dist.ProcessGroup.unbox(args[at]))
        return function.redispatch(keys & later_keys, *args, **kwargs)

    library = torch.library.Library("c10d", "IMPL")
    for name, observer in observers.items():
        function = getattr(torch.ops.c10d, name).default
        at = [argument.name for argument in function._schema.arguments].index("process_group")
        uncompiled = torch.compiler.disable(kernel)
        library.impl(name, functools.partial(uncompiled, function, at, observer), "BackendSelect", with_keyset=True)
    return library._destroy


def timeout_of(group: Any) -> timedelta | None:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)


def set_timeout(group: Any, timeout: timedelta) -> None:
    dist.distributed_c10d._set_pg_timeout(timeout, group)


def new_nccl_group(timeout: timedelta, ranks: list[int] | None = None) -> Any:
    # High priority lets a collective's kernel start ahead of compute kernels that are already queued.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout
    return dist.new_group(ranks, timeout=timeout, backend="nccl", pg_options=options)


def abort_nccl_groups(groups: list[Any], device: torch.device) -> None:
    """In one NCCL group call, because one abort could otherwise wait for the other group's kernels."""
    backend = groups[0]._get_backend(device)
    backend._group_start()
    for group in groups:
        group.abort()
    backend._group_end()
