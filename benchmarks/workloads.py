"""The trees that are measured. Each is a flat dict of tensors, which every peer can hold."""

from functools import cache

import torch

State = dict[str, torch.Tensor]


@cache
def gpt2() -> State:
    """The real GPT-2, and its AdamW moments after a step: 1.49 GB."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    tokens = torch.randint(50257, (1, 64))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    state = {f"model.{name}": p.detach().clone() for name, p in model.named_parameters()}
    for name, parameter in model.named_parameters():
        state |= {f"opt.{name}.{key}": value for key, value in optimizer.state[parameter].items()}
    return state


def weights() -> State:
    return {name: value for name, value in gpt2().items() if name.startswith("model.")}


def tenth(state: State) -> State:
    """The same leaves, each with a tenth of its rows."""
    return {
        name: value[: len(value) // 10].clone() if value.ndim else value
        for name, value in state.items()
    }


def with_adapters(base: State) -> State:
    """The base, and 96 new adapter leaves that have 1% of its bytes."""
    return base | {f"adapter.{n}": torch.randn(nbytes(base) // 100 // 96 // 4) for n in range(96)}


def many(count: int) -> State:
    return {f"expert.{n // 100}.w{n % 100}": torch.randn(64) for n in range(count)}


def nbytes(state: State) -> int:
    return sum(value.nbytes for value in state.values())
