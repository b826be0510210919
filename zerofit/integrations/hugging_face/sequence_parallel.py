"""Splits the sequence inside an unmodified pretrained model.

The decoder gets the whole batch, and so makes its positions and masks as ever. Its embedding is put off, and the first
block takes this rank's chunk of it. From there on, hidden states are `Chunked`: they look whole, and are not.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from zerofit.errors import ZerofitError
from zerofit.integrations.hugging_face.pretrained import by_name, is_cache
from zerofit.integrations.hugging_face.sequence_plan import SequencePlan
from zerofit.integrations.hugging_face.split_attention import KEYWORD, SplitAttention, Whole
from zerofit.parallel.checks import checksum_of
from zerofit.parallel.lazy import in_full, is_unmade
from zerofit.parallel.sequence.split import Chunked, SequenceGroup, Split, shares
from zerofit.tiling.deferred import Deferral, Deferred
from zerofit.torch_internals import is_plain, tree_map_only
from zerofit.zero.hooks import ModuleHook, WrappedMethod, parameter_names

Forward = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# By name, the dimension of the sequence in a block's arguments.
_OF_BLOCKS = {"position_embeddings": -2, "position_ids": -1, "cache_position": -1, "per_layer_input": 1}


def _unserved(module: nn.Module, why: str) -> ZerofitError:
    return ZerofitError(f"sequence_parallel_size cannot serve {type(module).__name__}, because {why}. Set it to 1.")


def _tokens_in(given: dict[str, Any]) -> Tensor:
    for name in ("input_ids", "inputs_embeds"):
        if isinstance(tokens := given.get(name), Tensor):
            return tokens
    raise ZerofitError("Under sequence_parallel_size, the model needs `input_ids` or `inputs_embeds`.")


def _changed(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any], change: Forward) -> Arguments:
    """`change` gets each argument's name and value."""
    named = zip([*names, *[""] * len(args)], args, strict=False)
    return tuple(change(*each) for each in named), {name: change(name, value) for name, value in kwargs.items()}


class SplitSequences:
    def __init__(
        self, plan: SequencePlan, group: SequenceGroup, device: torch.device, modes_with_chunks: tuple[bool, ...] = ()
    ) -> None:
        self._group, self._device, self._modes_with_chunks = group, device, modes_with_chunks
        self._exits, self._decoder = ExitStack(), plan.entries[-1]
        self._is_wanted: bool | None = None
        """Whether the running call is to be split; None outside one."""
        self._split: Split | None = None
        self._of_script: Split | None = None
        """How the script has split the running call's batch, if it has."""
        self._cuts: dict[tuple[Tensor, int], Tensor] = {}
        """Of what all blocks get, which each recomputed block would otherwise keep a copy of."""
        self._wrap(self._decoder, self._run_decoder)
        for entry in plan.entries:
            if not modes_with_chunks or entry.get_output_embeddings() is None:  # a script's chunks have their own loss
                self._wrap(entry, self._enter)
        # Hooks, and so outside whatever wraps a block's forward now or later.
        for block in plan.blocks:
            self._hook(block, functools.partial(self._before_block, parameter_names(block)), self._after_block)
        for norm in plan.norms:
            self._exits.callback(WrappedMethod(norm, "forward", lambda each: functools.partial(_on_chunk, each)).remove)
        for attention in plan.attentions:
            self._exits.callback(SplitAttention(attention, lambda: self._split is not None).remove)

    def remove(self) -> None:
        self._exits.close()

    def _wrap(self, module: nn.Module, wrapper: Forward) -> None:
        bound = functools.partial(wrapper, module, parameter_names(module))
        self._exits.callback(WrappedMethod(module, "forward", lambda forward: functools.partial(bound, forward)).remove)

    def _hook(self, module: nn.Module, before: Forward, after: Forward) -> None:
        self._exits.enter_context(module.register_forward_pre_hook(ModuleHook(before, boundary=True), with_kwargs=True))
        self._exits.enter_context(module.register_forward_hook(ModuleHook(after, boundary=True)))

    # The model

    def _enter(self, model: Any, names: list[str], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_wanted is not None:
            return forward(*args, **kwargs)
        given = by_name(names, args, kwargs)
        with ExitStack() as exits:
            exits.callback(vars(self).update, _is_wanted=None, _of_script=None)
            if self._modes_with_chunks:
                self._is_wanted = model.training in self._modes_with_chunks and not any(map(is_cache, given.values()))
                if self._is_wanted:
                    args, kwargs = _changed(names, args, kwargs, self._joiner(given))
            else:
                self._is_wanted = not self._needs_whole(model, given)
                if self._is_wanted:
                    self._check_same_batch(given)
            if self._is_wanted:
                self._defer_embedding(exits)
            return forward(*args, **kwargs)

    def _needs_whole(self, model: Any, given: dict[str, Any]) -> bool:
        """As a call does that gives attention's weights, or a cache to go on from."""
        if (wants_cache := given.get("use_cache")) is None:
            wants_cache = getattr(self._decoder.config, "use_cache", False) and given.get("labels") is None
        trains = model.training and torch.is_grad_enabled()
        return bool(
            (wants_cache and not trains) or given.get("output_attentions") or any(map(is_cache, given.values()))
        )

    def _joiner(self, given: dict[str, Any]) -> Forward:
        """For the arguments of a script that passes chunks."""
        shape = _tokens_in(given).shape
        lengths = self._group.all_gather(
            torch.full((1,), shape[1], device=self._device), [1] * self._group.size, "lengths"
        )
        split = self._of_script = Split(self._group, lengths.tolist())

        def joined(name: str, value: Any) -> Any:
            if isinstance(value, Tensor) and name == "position_ids":
                return split.join(value, -1)
            return split.join(value) if isinstance(value, Tensor) and value.shape[:2] == shape[:2] else value

        return joined

    @torch.compiler.disable
    def _check_same_batch(self, given: dict[str, Any]) -> None:
        mine = checksum_of(dict(sorted(given.items())), self._device).reshape(1)
        every = self._group.all_gather(mine, [1] * self._group.size, "the checksums of a batch")
        if is_plain(every) and (every != mine).any():
            raise ZerofitError(
                f"The {self._group.size} ranks of a sequence-parallel group got different batches. Use "
                "engine.dataloader(), or divide the data by engine.data_parallel_rank. With Trainer or Accelerate, "
                "set `sp_size` in their ParallelismConfig in place of sequence_parallel_size."
            )

    def _defer_embedding(self, exits: ExitStack) -> None:
        embedding = self._decoder.get_input_embeddings()
        is_a_table = any(isinstance(each, nn.Embedding) for each in embedding.modules())
        if is_a_table and not hasattr(embedding, "neftune_noise_alpha"):  # that noise is scaled by the length
            exits.enter_context(Deferral(embedding, lambda *_: None, lambda _: None).entered())

    def _run_decoder(self, decoder: Any, names: list[str], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        given = by_name(names, args, kwargs)
        if not self._is_wanted or (tokens := _tokens_in(given)).shape[1] < self._group.size:
            return forward(*args, **kwargs)
        split = self._of_script or Split(self._group, shares(tokens.shape[1], self._group.size))
        with ExitStack() as exits:
            exits.callback(self._cuts.clear)
            exits.callback(setattr, self, "_split", None)
            self._split = split
            try:
                output = forward(*args, **kwargs | {"return_dict": True})
            except RuntimeError as error:
                if all(f"({length})" in str(error) for length in (split.own, split.length)):
                    raise _unserved(decoder, "it combines a chunk with the whole sequence outside attention") from error
                raise
            finish = self._own_part if self._of_script else functools.partial(_as_whole, split, len(tokens))
            # The cache is empty, since the blocks did not get it.
            output = type(output)(**{key: finish(key, each) for key, each in output.items() if not is_cache(each)})
        return output if given.get("return_dict", decoder.config.return_dict) is not False else output.to_tuple()

    def _own_part(self, name: str, value: Any) -> Any:
        return tree_map_only(Tensor, self._chunk_of, value) if "hidden_state" in name else value

    # Its blocks

    def _chunk_of(self, hidden: Any) -> Tensor:
        split = self._split
        assert split
        chunk: Tensor
        if is_unmade(hidden, Chunked):
            chunk = hidden.chunk_of_rank
        elif is_unmade(hidden, Deferred) and not hidden.recipe.moves:
            chunk = hidden.recipe.run(split.cut(hidden.recipe.source))
        else:
            chunk = split.cut(in_full(hidden)) if hidden.shape[1] == split.length else hidden
        return chunk

    def _cut(self, dim: int, full: Tensor) -> Tensor:
        assert self._split
        if full.shape[dim] != self._split.length:
            shapes = f"{tuple(full.shape)}, for {self._split.length} tokens"
            raise _unserved(self._decoder, f"it gives its blocks an argument of the shape {shapes}")
        if (full, dim) not in self._cuts:
            self._cuts[full, dim] = self._split.cut(full, dim)
        return self._cuts[full, dim]

    def _before_block(self, names: list[str], block: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
        if not (split := self._split):
            return None

        def for_this_rank(name: str, value: Any) -> Any:
            if name == names[0]:
                return self._chunk_of(value)
            if name in _OF_BLOCKS:
                return tree_map_only(Tensor, functools.partial(self._cut, _OF_BLOCKS[name]), value)
            if isinstance(value, Tensor) and value.shape[:2] == hidden.shape[:2] and "mask" not in name:
                return self._cut(1, value)
            return None if is_cache(value) else value

        given = by_name(names, args, kwargs)
        whole, hidden = Whole(split, given.get("position_ids")), given[names[0]]
        if hidden.shape[1] != split.length:
            raise _unserved(block, f"its input has the shape {tuple(hidden.shape)}, for {split.length} tokens")
        args, kwargs = _changed(names, args, kwargs, for_this_rank)
        return args, kwargs | {KEYWORD: whole}

    def _after_block(self, _block: nn.Module, _args: Any, output: Any) -> Any:
        if not self._split:
            return None
        if isinstance(output, Tensor):
            return Chunked.of(output, self._split)
        return Chunked.of(output[0], self._split), *output[1:]


@torch.compiler.disable
def _on_chunk(forward: Forward, hidden: Any, *args: Any, **kwargs: Any) -> Any:
    if is_unmade(hidden, Chunked) and not args and not kwargs:
        return Chunked.of(forward(hidden.chunk_of_rank), hidden.how_split)
    return forward(hidden, *args, **kwargs)


def _as_whole(split: Split, batch: int, name: str, value: Any) -> Any:
    """What transformers has collected from inside the blocks."""

    def of_hidden(each: Tensor) -> Tensor:
        return Chunked.of(each, split) if each.shape[1] != split.length else each

    def of_router(each: Tensor) -> Tensor:
        return split.join(each.unflatten(0, (batch, -1))).flatten(0, 1) if each.dim() == 2 else split.join(each)

    if name not in ("hidden_states", "router_logits"):
        return value
    return tree_map_only(Tensor, of_hidden if name == "hidden_states" else of_router, value)
