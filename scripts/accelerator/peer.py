"""transformers under `torch.compile`, in a process of its own.

On a GPU, `generate` compiles its decoding step, with CUDA graphs, when its cache is static.
"""

import contextlib
import importlib.util
import multiprocessing
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

Prompts = list[list[int]]


def objection(back_end: str) -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "not run, since PyTorch is not installed"
    return "not run, since it needs a GPU" if back_end == "tpu" else None


class Peer:
    """Builds a model of random weights, and compiles it on `warm_ups`, while its caller goes on."""

    def __init__(
        self, config: dict[str, Any], on_gpu: bool, warm_ups: list[Prompts], width: int, answer: int
    ) -> None:
        """Prompts are padded to `width` tokens, and every answer has `answer` tokens."""
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = multiprocessing.Pipe()
        arguments = (far_end, config, on_gpu, warm_ups, width, answer)
        context.Process(target=_serve, args=arguments, daemon=True).start()
        far_end.close()

    def wait_until_ready(self, seconds: float) -> None:
        if not self._pipe.poll(max(seconds, 0)):
            raise TimeoutError("it was still compiling when the time ran out")
        self._receive()

    def generate(self, prompts: Prompts) -> tuple[Prompts, float]:
        """Greedy answers, and their seconds."""
        self._pipe.send(prompts)
        return self._receive()

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError("its process has ended; its error is above") from None


def _generate(model: Any, prompts: Prompts, width: int, answer: int) -> tuple[Prompts, float]:
    import torch

    tokens = torch.tensor([[0] * (width - len(each)) + each for each in prompts])
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])
    model.generation_config.eos_token_id = None
    began = time.perf_counter()
    output = model.generate(
        tokens.to(model.device),
        attention_mask=mask.to(model.device),
        max_new_tokens=answer,
        do_sample=False,
        pad_token_id=0,
        cache_implementation="static",
    )
    answers = output[:, width:].tolist()
    return answers, time.perf_counter() - began


def _serve(
    pipe: Connection,
    config: dict[str, Any],
    on_gpu: bool,
    warm_ups: list[Prompts],
    width: int,
    answer: int,
) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda" if on_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config), dtype=torch.bfloat16
        ).eval()
    for prompts in warm_ups:
        for _ in range(2):  # the second records the CUDA graphs
            _generate(model, prompts, width, answer)
    pipe.send("ready")
    with contextlib.suppress(EOFError):  # the part has ended
        while True:
            pipe.send(_generate(model, pipe.recv(), width, answer))


def _print_first_tokens(folder: str, device: str, prompt: str) -> None:
    """Prints two, since the first comes before anything is compiled."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    tokens = tokenizer.encode(prompt)
    (answer,), _ = _generate(model, [tokens], len(tokens), answer=2)
    print(tokenizer.decode(answer), flush=True)


if __name__ == "__main__":
    _print_first_tokens(*sys.argv[1:])
