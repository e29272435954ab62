"""A model's decoder layers, and the calls that each would get, so that one can run without the others."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from te_quant.cpu_products import quick_products
from te_quant.errors import QuantizationError
from te_quant.patches.layer import Layer, layers
from te_quant.patches.swap import Override
from te_quant.structure import Model, chunks, is_a, unwrap, walk


class Enough(Exception):
    """Raised inside a forward pass of which no more is needed."""


class Call(NamedTuple):
    """A module's arguments. The hidden states go in the place `slot`, a position or a keyword, if there is one."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    slot: int | str | None = None

    def __call__(self, module: nn.Module, hidden: Tensor | None) -> Any:
        args = [hidden if position == self.slot else arg for position, arg in enumerate(self.args)]
        return module(*args, **{key: hidden if key == self.slot else arg for key, arg in self.kwargs.items()})


@dataclass
class Block:
    """A module with one call for each batch. Consecutive blocks share `states`, the batches' hidden states."""

    module: nn.Module
    layers: Sequence[Layer]
    calls: Sequence[Call]
    states: list[Any]

    def output(self, batch: int) -> Any:
        state = self.states[batch]  # which a layer may add to in place
        with quick_products(state if isinstance(state, Tensor) else next(self.module.parameters(), None)):
            return self.calls[batch](self.module, state.clone() if isinstance(state, Tensor) else state)

    def run(self, before_each: Callable[[], object] = lambda: None) -> None:
        for batch in range(len(self.calls)):
            before_each()
            with suppress(Enough):
                self.output(batch)

    def advance(self) -> None:
        """Run, and keep the outputs as the next block's inputs."""
        for batch, call in enumerate(self.calls):
            output = self.output(batch)
            if call.slot is not None:
                self.states[batch] = output if isinstance(output, Tensor) else output[0]


def decoder_layers(model: nn.Module) -> Sequence[nn.Module]:
    """The list of modules that holds the most parameters, if there is one. A vision tower does not count."""
    text = next((module for name, module in model.named_modules() if name.endswith("language_model")), model)
    lists = [
        place.module for place in walk(text) if isinstance(place.module, nn.ModuleList) and not place.is_in_tower()
    ]
    return list(max(lists, key=_size, default=()))


def _size(module: nn.Module) -> int:
    """ZeRO-3 leaves its parameters empty, and notes their sizes."""
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in module.parameters())


class Recorder:
    """Stands in for each of a stack's layers, and notes how it is called.

    Only the first call runs for real, to show what a layer returns. `with_outputs` lets them all run.
    `is_chain` says whether each layer was handed the output of the one before, and nothing else of it.
    """

    def __init__(self, stack: Sequence[nn.Module], with_outputs: bool = False, stop: bool = False) -> None:
        self.stack, self.with_outputs, self.stop = stack, with_outputs, stop
        self.calls: list[list[Call]] = [[] for _ in stack]
        self.states: list[Tensor] = []
        self.is_chain = bool(stack)
        self._last: Tensor | None = None
        self._has_skipped = False
        self._others: list[Any] = []
        self._wrap: Callable[[Tensor], Any] | None = None

    def __enter__(self) -> "Recorder":
        self._overrides = [Override(layer, "forward", self._stand_in(index)) for index, layer in enumerate(self.stack)]
        return self

    def __exit__(self, *exception: object) -> None:
        for override in self._overrides:
            override.undo()
        self.is_chain &= all(len(calls) == len(self.states) > 0 for calls in self.calls)

    def _stand_in(self, index: int) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            given: dict[Any, Any] = dict(enumerate(args)) | kwargs
            slot = next((key for key, value in given.items() if isinstance(value, Tensor)), None)
            self.is_chain &= slot is not None and (index == 0 or _is_same(given[slot], self._last))
            self.is_chain &= not any(value is other for value in given.values() for other in self._others)
            if not self.is_chain and self._has_skipped:
                raise Enough  # the layers that follow may need what the skipped ones leave behind
            if not self.is_chain:
                return self._overrides[index](*args, **kwargs)
            self.calls[index].append(_replayable(args, kwargs, slot))
            if index == 0:
                _require_no_past(given.values())
                self.states.append(given[slot].clone())
            if self.stop and index == len(self.stack) - 1 and self._wrap is not None:
                raise Enough
            if self._wrap is not None and not self.with_outputs:
                self._last, self._has_skipped = given[slot].detach(), True
                return self._wrap(self._last)
            return self._learn(self._overrides[index](*args, **kwargs), given[slot])

        return forward

    def _learn(self, output: Any, hidden: Tensor) -> Any:
        first, *others = output if type(output) in (tuple, list) else [output]
        self._others = [other for other in others if _is_attention_map(other)]
        self.is_chain &= isinstance(first, Tensor) and first.shape == hidden.shape
        self.is_chain &= sum(map(_is_state, others)) == len(self._others)
        self._last = first
        self._wrap = lambda hidden: hidden if isinstance(output, Tensor) else type(output)((hidden, *others))
        return output

    @property
    def shares_state(self) -> bool:
        """Whether the layers are handed a dictionary, in which some leave keys and values for later ones."""
        calls = (call for calls in self.calls for call in calls[:1])
        return any(isinstance(x, MutableMapping) for call in calls for x in (*call.args, *call.kwargs.values()))

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """A context in which the stack does not run. For one recorded batch after another, it returns `states`."""

        def forward(states: Iterator[Tensor], *args: Any, **kwargs: Any) -> Any:
            assert self._wrap is not None
            return self._wrap(next(states))

        with ExitStack() as overrides:
            for layer in self.stack:
                overrides.callback(Override(layer, "forward", partial(forward, iter(self.states))).undo)
            yield

    def blocks(self) -> Iterator[Block]:
        return (
            Block(layer, layers(layer), calls, self.states) for layer, calls in zip(self.stack, self.calls, strict=True)
        )


def _is_same(x: Tensor, other: Tensor | None) -> bool:
    return other is not None and (x.data_ptr(), x.shape, x.stride()) == (other.data_ptr(), other.shape, other.stride())


def _require_no_past(arguments: Iterable[Any]) -> None:
    if any(is_a(value, "transformers.Cache") and value.get_seq_length() for value in arguments):
        raise QuantizationError(
            "this method cannot calibrate on generation; have the forward loop pass whole sequences."
        )


def _is_attention_map(value: object) -> bool:
    """BLOOM's layers return theirs whether or not anything asks for it."""
    return isinstance(value, Tensor) and value.dim() == 4 and value.shape[2] == value.shape[3]


def _is_state(value: object) -> bool:
    return value is not None and not is_a(value, "transformers.Cache")


def _replayable(args: Sequence[Any], kwargs: dict[str, Any], slot: int | str | None) -> Call:
    """Without the hidden states, and without a cache of keys and values, which each replay would add to."""

    def kept(key: int | str, value: Any) -> Any:
        return None if key == slot or is_a(value, "transformers.Cache") else value

    return Call(tuple(kept(*item) for item in enumerate(args)), {key: kept(key, kwargs[key]) for key in kwargs}, slot)


def record_blocks(model: Model, run: Callable[[], object], with_outputs: bool) -> list[Block]:
    """The model's decoder layers. Where they form no chain, the whole model is run again for each of them."""
    roots = [unwrap(chunk) for chunk in chunks(model)]
    whole: list[Call] = []
    note = lambda _, args, kwargs: whole.append(_replayable(args, kwargs, None))  # noqa: E731
    with roots[0].register_forward_pre_hook(note, with_kwargs=True):
        try:
            with ExitStack() as stack:
                recorders = [stack.enter_context(Recorder(decoder_layers(root), with_outputs)) for root in roots]
                run()
        except Enough:
            whole.clear()
            run()
    if all(recorder.is_chain for recorder in recorders):
        return [block for recorder in recorders for block in recorder.blocks()]
    if with_outputs or len(roots) > 1 or not whole:
        raise QuantizationError(
            "the forward loop ran neither the model nor a chain of decoder layers; have it call the model."
        )
    parts = [found for part in decoder_layers(roots[0]) if (found := layers(part))]
    return [Block(roots[0], part, whole, [None] * len(whole)) for part in parts or [layers(model)] if part]
