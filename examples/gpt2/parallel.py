"""The same forward pass, tensor-parallel over chips.

Each chip has a part of every layer's heads and of its MLP, and of the vocabulary. A token takes one
group task for the whole pass, and one on a thread that samples. The group task does not write what
it reads, so the engine may run it again when a chip dies: the keys and values of new tokens go into
the cache only at the end of the step.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from distworker import Future, In, InOut, Out, Worker, communicator
from model import (
    Array,
    Layer,
    Linear,
    Model,
    Sampler,
    Storage,
    attend,
    gelu,
    split_heads,
)
from threadpoolctl import threadpool_limits


def split_layers(layers: list[Layer], num_chips: int) -> list[list[Layer]]:
    """Each chip's part of the layers."""
    storage = Storage([part.weight for layer in layers for part in layer])

    def columns(whole: Linear, rank: int, blocks: int = 1) -> Linear:
        """A part of each of the `blocks` that make up the output."""
        own = np.arange(len(whole.bias)).reshape(blocks, num_chips, -1)[:, rank].ravel()
        return Linear(storage.copy(whole.weight.take(own, axis=1)), whole.bias[own])

    def rows(whole: Linear, rank: int) -> Linear:
        """A part of the input. The chips' outputs add up, so only the first has the bias."""
        own = np.split(whole.weight, num_chips)[rank]
        # BLAS is quickest over long runs of memory.
        weight = storage.copy(own, "F" if own.shape[0] > own.shape[1] else "C")
        return Linear(weight, whole.bias * (rank == 0))

    def part(whole: Layer, rank: int) -> Layer:
        return whole._replace(
            attention_in=columns(whole.attention_in, rank, blocks=3),
            attention_out=rows(whole.attention_out, rank),
            mlp_in=columns(whole.mlp_in, rank),
            mlp_out=rows(whole.mlp_out, rank),
        )

    return [[part(layer, rank) for layer in layers] for rank in range(num_chips)]


def sample(
    sampler: Sampler, logits: Array, fresh: Array, cache: Array, tokens: Array, length: Array
) -> None:
    """Ends a step: it moves the new keys and values into the cache, and chooses the next token."""
    start, end = int(length), int(length) + fresh.shape[-2]
    cache[..., start:end, :] = fresh
    tokens[end], length[...] = sampler(logits, end), end


class ShardedModel:
    """A model on `num_chips` chips, which run during a `with` block."""

    def __init__(self, model: Model, num_chips: int) -> None:
        width, units = model.words.shape[1], len(model.layers[0].mlp_in.bias)
        if model.num_heads % num_chips or units % num_chips:
            parts = f"{model.num_heads} heads and an MLP of {units}"
            raise ValueError(f"{parts} cannot be split evenly among {num_chips} chips")
        self.model, self.num_chips = model, num_chips
        self.num_heads, self.head_size = model.num_heads // num_chips, width // model.num_heads
        self.layers = split_layers(model.layers, num_chips)
        # A chip is one core, so its BLAS gets one thread, however many CPUs there are.
        self.worker = Worker(
            num_devices=num_chips, num_sub_workers=0, initializer=threadpool_limits, initargs=[1]
        )
        # The chips, and any that replaces one, inherit a registered function with its object. So they
        # share the weights, in the huge pages of their `Storage`, and no task has to carry them.
        self._forward = self.worker.register(self.forward)

    def __enter__(self) -> Self:
        self.worker.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.worker.__exit__(kind)

    def forward(
        self, tokens: Array, length: Array, cache: Array, fresh: Array, logits: Array
    ) -> None:
        """A chip's part of the pass, over as many tokens as `fresh` has room for.

        `length` is the number of tokens in the cache. It is an array, because a captured task keeps
        its other arguments for good.
        """
        model, chips, start = self.model, communicator(), int(length)
        rank, new = chips.rank, slice(start, start + fresh.shape[-2])
        x = model.words[tokens[new]] + model.positions[new]
        for layer, past, own in zip(self.layers[rank], cache[rank], fresh[rank], strict=True):
            heads = split_heads(layer.attention_in(layer.attention_norm(x)), self.head_size)
            own[:] = heads[1:]
            keys, values = np.concatenate([past[:, :, :start], own], axis=2)
            x = x + chips.all_reduce(layer.attention_out(attend(heads[0], keys, values)))
            x = x + chips.all_reduce(layer.mlp_out(gelu(layer.mlp_in(layer.mlp_norm(x)))))
        part = slice(len(logits) * rank // chips.size, len(logits) * (rank + 1) // chips.size)
        np.matmul(model.words[part], model.final_norm(x[-1]), out=logits[part])

    def _keys_and_values(self, count: int) -> Array:
        shape = self.num_chips, len(self.model.layers), 2, self.num_heads, count, self.head_size
        return self.worker.array(shape, np.float32)

    def _step(
        self, count: int, sampler: Sampler, cache: Array, tokens: Array, length: Array
    ) -> Future[None]:
        """Submits the tasks that read `count` more tokens, and choose the next."""
        w, chips = self.worker, self.num_chips
        fresh, logits = self._keys_and_values(count), w.array(len(self.model.words), np.float32)
        arrays = In(tokens), In(length), In(cache), Out(fresh), Out(logits)
        w.submit(self._forward, *arrays, on="chip", worker_index=0, group_size=chips, max_retries=3)
        state = InOut(cache), InOut(tokens), InOut(length)
        return w.submit(sample, sampler, In(logits), In(fresh), *state, on="thread")

    def generate(self, prompt: Sequence[int], count: int, sampler: Sampler) -> Iterator[int]:
        """The `count` tokens that follow `prompt`."""
        w, end = self.worker, len(prompt) + count
        tokens = w.share([*prompt, *[0] * count])
        state = self._keys_and_values(end), tokens, w.share(0)
        with w.capture() as step:
            self._step(1, sampler, *state)
        # The prompt goes through at once. After it, one launch always waits behind the one that runs.
        pending = deque([self._step(len(prompt), sampler, *state)])
        for position in range(len(prompt), end):
            if position + 1 < end:
                pending.append(step.launch())
            pending.popleft().result()
            yield int(tokens[position])
