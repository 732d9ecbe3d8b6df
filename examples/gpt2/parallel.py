"""The same forward pass, tensor-parallel over the chips of a worker.

Each chip has a part of every layer's heads and of its MLP, and of the vocabulary. No chip task
writes what it reads, so the engine may run it again when a chip dies: the keys and values of new
tokens go into the cache only at the end of the step.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from distworker import Future, In, InOut, Out, PerRank, Worker, communicator
from model import Array, Layer, Linear, Model, Norm, Sampler, attend, gelu, split_heads

# The tasks. `length` is the number of tokens in the cache. It is an array, because a captured task
# keeps its other arguments for good.


def embed(words: Array, positions: Array, tokens: Array, length: Array, x: Array) -> None:
    new = slice(length, length + len(x))
    x[:] = words[tokens[new]] + positions[new]


def block(layer: Layer, cache: Array, length: Array, x: Array, y: Array, fresh: Array) -> None:
    chips = communicator()
    heads = split_heads(layer.attention_in(layer.attention_norm(x)), cache.shape[-1])
    fresh[:] = heads[1:]
    keys, values = np.concatenate([cache[:, :, :length], fresh], axis=2)
    x = x + chips.all_reduce(layer.attention_out(attend(heads[0], keys, values)))
    y[:] = x + chips.all_reduce(layer.mlp_out(gelu(layer.mlp_in(layer.mlp_norm(x)))))


def score(norm: Norm, words: Array, x: Array, logits: Array) -> None:
    np.matmul(words, norm(x[-1]), out=logits)


def sample(
    sampler: Sampler, logits: Array, fresh: Array, cache: Array, tokens: Array, length: Array
) -> None:
    start, end = int(length), int(length) + fresh.shape[-2]
    cache[..., start:end, :] = fresh
    tokens[end], length[...] = sampler(logits, end), end


class ShardedModel:
    """A model's weights in the arena of `worker`, each of them once, for `num_chips` chips."""

    def __init__(self, worker: Worker, model: Model, num_chips: int) -> None:
        width, units = model.words.shape[1], len(model.layers[0].mlp_in.bias)
        if model.num_heads % num_chips or units % num_chips:
            parts = f"{model.num_heads} heads and an MLP of {units}"
            raise ValueError(f"{parts} cannot be split evenly among {num_chips} chips")
        self.worker, self.num_chips = worker, num_chips
        self.num_heads, self.head_size = model.num_heads // num_chips, width // model.num_heads
        share = partial(worker.share, readonly=True)

        def norm(whole: Norm) -> Norm:
            return Norm(share(whole.weight), share(whole.bias), whole.epsilon)

        def columns(whole: Linear, rank: int, blocks: int = 1) -> Linear:
            """A part of each of the `blocks` that make up the output."""
            own = np.arange(len(whole.bias)).reshape(blocks, num_chips, -1)[:, rank].ravel()
            return Linear(share(whole.weight.take(own, axis=1)), share(whole.bias[own]))

        def rows(whole: Linear, rank: int) -> Linear:
            """A part of the input. The chips' outputs add up, so only the first has the bias."""
            bias = share(whole.bias * (rank == 0))
            return Linear(share(np.split(whole.weight, num_chips)[rank]), bias)

        def shards(whole: Layer) -> list[Layer]:
            attention_norm, mlp_norm = norm(whole.attention_norm), norm(whole.mlp_norm)
            return [
                Layer(
                    attention_norm,
                    columns(whole.attention_in, rank, blocks=3),
                    rows(whole.attention_out, rank),
                    mlp_norm,
                    columns(whole.mlp_in, rank),
                    rows(whole.mlp_out, rank),
                )
                for rank in range(num_chips)
            ]

        self.words, self.positions = share(model.words), share(model.positions)
        self.layers, self.final_norm = list(map(shards, model.layers)), norm(model.final_norm)

    def _keys_and_values(self, count: int) -> Array:
        shape = len(self.layers), self.num_chips, 2, self.num_heads, count, self.head_size
        return self.worker.array(shape, np.float32)

    def _step(
        self, count: int, sampler: Sampler, cache: Array, tokens: Array, length: Array
    ) -> Future[None]:
        """Submits the tasks that read `count` more tokens, and choose the next."""
        w, chips = self.worker, self.num_chips
        on_chips = partial(w.submit, on="chip", worker_index=0, group_size=chips, max_retries=3)
        # What goes into each layer and out of the last, with a copy for each chip.
        x = w.array((len(self.layers) + 1, chips, count, self.words.shape[1]), np.float32)
        fresh, logits = self._keys_and_values(count), w.array(len(self.words), np.float32)

        on_chips(embed, self.words, self.positions, In(tokens), In(length), PerRank(Out(x[0])))
        for i, shards in enumerate(self.layers):
            inputs = PerRank(shards), PerRank(In(cache[i])), In(length), PerRank(In(x[i]))
            on_chips(block, *inputs, PerRank(Out(x[i + 1])), PerRank(Out(fresh[i])))
        words = PerRank(np.array_split(self.words, chips))
        parts = PerRank([Out(part) for part in np.array_split(logits, chips)])
        on_chips(score, self.final_norm, words, PerRank(In(x[-1])), parts)
        state = InOut(cache), InOut(tokens), InOut(length)
        return w.submit(sample, sampler, In(logits), In(fresh), *state, on="sub")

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
