"""Generates text with GPT-2, tensor-parallel over chips, and prints the tokens per second."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import model as plain
from distworker import Worker
from parallel import ShardedModel
from threadpoolctl import threadpool_limits
from tokenizers import Tokenizer


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompt", nargs="?", default="Once upon a time")
    add("--model", default="distilbert/distilgpt2", help="a directory, or a name on Hugging Face")
    add("--tokens", type=int, default=64, help="how many to generate (default: 64)")
    add("--chips", type=int, nargs="+", default=[1, 2], help="a run with each (default: 1 2)")
    add("--temperature", type=float, default=0, help="default: 0, the likeliest token")
    add("--seed", type=int, default=0)
    add("--kill", action="store_true", help="kills the last chip half-way through each run")
    add("--trace", nargs="+", metavar="FILE", help="of the last run: .json, .dot or .txt")
    add("--compare", action="store_true", help="also runs plain NumPy, with a thread for each chip")
    options = parser.parse_args()
    if options.tokens < 2 or min(options.chips) < 1 or min(options.temperature, options.seed) < 0:
        parser.error("it takes at least 2 tokens and 1 chip, and no negative temperature or seed")
    return options


def find(name: str) -> Path:
    if os.path.isdir(name):
        return Path(name)
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(snapshot_download(name, allow_patterns=files))


def measure(title: str, stream: Iterator[int]) -> list[int]:
    """Takes the tokens, and prints their rate. The first, which reads the prompt, is not timed."""
    tokens = [next(stream)]
    start = time.perf_counter()
    tokens += stream
    print(f"{title}: {(len(tokens) - 1) / (time.perf_counter() - start):.1f} tokens/s", flush=True)
    return tokens


def killing(stream: Iterator[int], after: int, worker: Worker, chip: int) -> Iterator[int]:
    for number, token in enumerate(stream, 1):
        if number == after and (pid := worker.child_pid("chip", chip)):
            os.kill(pid, signal.SIGKILL)
            print(f"killed chip {chip} after {number} tokens", flush=True)
        yield token


def run(options: argparse.Namespace) -> None:
    directory = find(options.model)
    model = plain.load(directory)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json")).compile()
    prompt = list(tokenizer.encode(options.prompt).ids)
    room = len(model.positions) - options.tokens
    if not 0 < len(prompt) <= room:
        raise ValueError(f"the prompt has {len(prompt)} tokens, and there is room for 1 to {room}")
    request = prompt, options.tokens, plain.Sampler(options.temperature, options.seed)

    outputs = {}
    for chips in options.chips:
        with ShardedModel(model, chips) as sharded:
            w, stream = sharded.worker, sharded.generate(*request)
            if options.kill:
                stream = killing(stream, options.tokens // 2, w, chips - 1)
            with w.trace(*options.trace) if options.trace else nullcontext():
                title = f"{chips} chip{'s' * (chips > 1)}"
                outputs[title] = measure(title, stream)
            if options.kill:
                counts = w.counters()
                print(f"chips replaced: {counts.respawned}, tasks retried: {counts.retried}")
        if options.compare:
            with threadpool_limits(chips):
                title = f"NumPy on {chips} thread{'s' * (chips > 1)}"
                outputs[title] = measure(title, plain.generate(model, *request))

    texts = {title: tokenizer.decode(prompt + tokens) for title, tokens in outputs.items()}
    if len(set(map(tuple, outputs.values()))) > 1:
        sys.exit("the runs differ:\n" + "\n".join(f"{it}: {text!r}" for it, text in texts.items()))
    print(f"\n{texts[title]}")


if __name__ == "__main__":
    try:
        run(parse())
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
