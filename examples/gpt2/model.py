"""A GPT-2 model from Hugging Face, and its forward pass in plain NumPy, in one process."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

Array: TypeAlias = NDArray[Any]

CACHE_LINE = 64


class Norm(NamedTuple):
    weight: Array
    bias: Array
    epsilon: float

    def __call__(self, x: Array) -> Array:
        x = x - x.mean(-1, keepdims=True)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * self.weight + self.bias


class Linear(NamedTuple):
    weight: Array
    bias: Array

    def __call__(self, x: Array) -> Array:
        return x @ self.weight + self.bias


class Layer(NamedTuple):
    attention_norm: Norm
    attention_in: Linear
    """Its columns are the queries of all heads, then their keys, then their values."""
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear


@dataclass(frozen=True)
class Model:
    num_heads: int
    words: Array
    """A row for each token. It embeds the input, and scores the output."""
    positions: Array
    layers: list[Layer]
    final_norm: Norm


class Storage:
    """One allocation with room for all of `matrices`.

    NumPy asks for huge pages only for a large array, and weights are read quicker from those.
    """

    def __init__(self, matrices: Sequence[Array]) -> None:
        room = np.empty(sum(it.nbytes for it in matrices) + CACHE_LINE, np.uint8)
        self._free = room[-room.ctypes.data % CACHE_LINE :]

    def copy(self, matrix: Array, order: Literal["C", "F"] = "C") -> Array:
        copy: Array = np.ndarray(matrix.shape, matrix.dtype, self._free, order=order)
        copy[...], self._free = matrix, self._free[matrix.nbytes :]
        return copy


def load(directory: Path) -> Model:
    """Reads `config.json` and `model.safetensors`."""
    config = json.loads((directory / "config.json").read_text())
    if (config.get("model_type"), config.get("activation_function")) != ("gpt2", "gelu_new"):
        raise ValueError(f"{directory} is not a GPT-2 model")
    tensors = {
        name.removeprefix("transformer."): tensor.astype(np.float32, copy=False)
        for name, tensor in load_file(directory / "model.safetensors").items()
    }
    matrices = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 2}
    storage = Storage(list(matrices.values()))
    for name, matrix in matrices.items():
        # BLAS is quickest over long runs of memory, and its threads each take a part of the output.
        is_by_columns = name.endswith(("wte.weight", "c_proj.weight"))
        tensors[name] = storage.copy(matrix, "F" if is_by_columns else "C")

    def linear(name: str) -> Linear:
        return Linear(tensors[f"{name}.weight"], tensors[f"{name}.bias"])

    def norm(name: str) -> Norm:
        return Norm(*linear(name), config["layer_norm_epsilon"])

    def layer(at: str) -> Layer:
        attention = norm(f"{at}.ln_1"), linear(f"{at}.attn.c_attn"), linear(f"{at}.attn.c_proj")
        mlp = norm(f"{at}.ln_2"), linear(f"{at}.mlp.c_fc"), linear(f"{at}.mlp.c_proj")
        return Layer(*attention, *mlp)

    layers = [layer(f"h.{number}") for number in range(config["n_layer"])]
    words, positions = tensors["wte.weight"], tensors["wpe.weight"]
    return Model(config["n_head"], words, positions, layers, norm("ln_f"))


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def split_heads(x: Array, head_size: int) -> Array:
    """What `attention_in` gives, as [query, key or value; head; token; element]."""
    return x.reshape(len(x), 3, -1, head_size).transpose(1, 2, 0, 3)


def attend(queries: Array, keys: Array, values: Array) -> Array:
    """Causal attention. The queries are those of the last tokens. It gives a row for each."""
    _, count, head_size = queries.shape
    length = keys.shape[1]
    scores = queries @ keys.swapaxes(1, 2) / head_size**0.5
    scores = np.where(np.tri(count, length, length - count, bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = weights / weights.sum(-1, keepdims=True) @ values
    return mixed.swapaxes(0, 1).reshape(count, -1)


@dataclass(frozen=True)
class Sampler:
    """Chooses a token. It has no state, so every process makes the same choice."""

    temperature: float = 0
    seed: int = 0

    def __call__(self, logits: Array, position: int) -> int:
        if self.temperature:
            noise = np.random.default_rng([self.seed, position]).gumbel(size=len(logits))
            logits = logits + self.temperature * noise
        return int(logits.argmax())


def generate(model: Model, prompt: Sequence[int], count: int, sampler: Sampler) -> Iterator[int]:
    """The `count` tokens that follow `prompt`."""
    head_size = model.words.shape[1] // model.num_heads
    shape = len(model.layers), 2, model.num_heads, len(prompt) + count, head_size
    caches, new = np.empty(shape, np.float32), list(prompt)
    for end in range(len(prompt), len(prompt) + count):
        start = end - len(new)
        x = model.words[new] + model.positions[start:end]
        for layer, cache in zip(model.layers, caches, strict=True):
            heads = split_heads(layer.attention_in(layer.attention_norm(x)), head_size)
            cache[:, :, start:end] = heads[1:]
            x = x + layer.attention_out(attend(heads[0], *cache[:, :, :end]))
            x = x + layer.mlp_out(gelu(layer.mlp_in(layer.mlp_norm(x))))
        new = [sampler(model.words @ model.final_norm(x[-1]), end)]
        yield new[0]
