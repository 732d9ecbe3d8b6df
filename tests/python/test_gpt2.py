"""The example in examples/gpt2: on a tiny random model, and on distilgpt2."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

EXAMPLE = Path(__file__).parents[2] / "examples/gpt2"
sys.path.insert(0, str(EXAMPLE))
sys.dont_write_bytecode = True

import model as plain
from parallel import ShardedModel

WIDTH, HEADS, WORDS, POSITIONS, LAYERS = 48, 6, 101, 40, 2
PROMPT = [5, 17, 99, 3]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A directory like one from Hugging Face. Its words are numbers."""
    directory, rng = tmp_path_factory.mktemp("tiny"), np.random.default_rng(1)
    shapes = {"wte": (WORDS, WIDTH), "wpe": (POSITIONS, WIDTH), "ln_f": (WIDTH,)}
    for i in range(LAYERS):
        shapes |= {f"h.{i}.ln_1": (WIDTH,), f"h.{i}.ln_2": (WIDTH,)}
        shapes |= {f"h.{i}.attn.c_attn": (WIDTH, 3 * WIDTH), f"h.{i}.attn.c_proj": (WIDTH, WIDTH)}
        shapes |= {f"h.{i}.mlp.c_fc": (WIDTH, 4 * WIDTH), f"h.{i}.mlp.c_proj": (4 * WIDTH, WIDTH)}
    tensors = {}
    for name, shape in shapes.items():
        tensors[f"transformer.{name}.weight"] = rng.normal(len(shape) == 1, 0.3, shape)
        tensors[f"transformer.{name}.bias"] = rng.normal(0, 0.3, shape[-1])
    save_file({k: v.astype("f4") for k, v in tensors.items()}, directory / "model.safetensors")
    config = {"model_type": "gpt2", "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
    (directory / "config.json").write_text(
        json.dumps(config | {"n_head": HEADS, "n_layer": LAYERS})
    )
    tokenizer = Tokenizer(models.WordLevel({str(it): it for it in range(WORDS)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


def generate(*arguments, status=0):
    command = [sys.executable, "-B", EXAMPLE / "generate.py", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def test_the_cache_changes_no_token(tiny):
    model, tokens = plain.load(tiny), list(PROMPT)
    for _ in range(30):
        tokens += plain.generate(model, tokens, 1, plain.Sampler())
    assert PROMPT + list(plain.generate(model, PROMPT, 30, plain.Sampler())) == tokens
    assert len(set(tokens)) > 8


@pytest.mark.parametrize("chips", [1, 2, 3])
def test_the_chips_give_the_tokens_of_plain_numpy(tiny, chips):
    model = plain.load(tiny)
    with ShardedModel(model, chips) as sharded:
        # The chips' matrices add up to the model's, with none of them twice.
        sizes = [it.weight.size for own in sharded.layers for layer in own for it in layer]
        norms = 2 * LAYERS * WIDTH
        assert sum(sizes) - chips * norms == 12 * LAYERS * WIDTH**2
        for sampler in plain.Sampler(), plain.Sampler(temperature=2, seed=7):
            expected = list(plain.generate(model, PROMPT, 36, sampler))
            assert list(sharded.generate(PROMPT, 36, sampler)) == expected


def test_a_killed_chip_changes_no_token(tiny, tmp_path):
    prompt, trace = " ".join(map(str, PROMPT)), tmp_path / "trace.json"
    output = generate(
        prompt, "--model", tiny, "--tokens=30", "--kill", "--compare", "--trace", trace
    )
    expected = PROMPT + list(plain.generate(plain.load(tiny), PROMPT, 30, plain.Sampler()))
    assert output.splitlines()[-1].split() == list(map(str, expected))
    assert output.count("chips replaced: 1,") == 2
    rates = re.findall(r"(?m)^(.*): [\d.]+ tokens/s$", output)
    assert rates == ["1 chip", "NumPy on 1 thread", "2 chips", "NumPy on 2 threads"]
    names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("sample") == 30 and names.count("ShardedModel.forward") >= 30 * 2


def test_what_cannot_run_is_refused(tiny):
    assert "room for 1 to 1" in generate("1 2", "--model", tiny, "--tokens=39", status=1)
    assert "6 heads" in generate("1", "--model", tiny, "--tokens=2", "--chips=4", status=1)


# What `transformers` generates, greedily.
TEXT = (
    "Once upon a time of war, the United States was the only country in the world to have a "
    "military presence. The United States was the only country in the world to have a military "
    "presence. The United States was the"
)


@pytest.mark.full
def test_distilgpt2():
    output = generate("--tokens=40", "--kill", "--compare")
    assert output.partition("\n\n")[2] == TEXT + "\n"
