"""The trees that are measured. Each is a flat dict of tensors, which every peer can hold."""

from functools import cache

import torch

State = dict[str, torch.Tensor]


@cache
def gpt2() -> State:
    """Load the real GPT-2, with its AdamW moments after a step: 1.49 GB."""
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


@cache
def random_weights(share: float = 1) -> State:
    """Random numbers in the shapes of GPT-2's weights, 498 MB, with `share` of each one's rows."""
    torch.manual_seed(0)
    block = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,), *[(768,)] * 6]
    shapes = [(50257, 768), (1024, 768), *block * 12, (768,), (768,)]
    return {
        f"w{n}": torch.randn(round(rows * share), *rest) for n, (rows, *rest) in enumerate(shapes)
    }


def tenth(state: State) -> State:
    """Cut each leaf to a tenth of its rows."""
    return {
        name: value[: len(value) // 10].clone() if value.ndim else value
        for name, value in state.items()
    }


def with_adapters(base: State) -> State:
    """Add 96 new adapter leaves to `base`, which have 1% of its bytes."""
    return base | {f"adapter.{n}": torch.randn(nbytes(base) // 100 // 96 // 4) for n in range(96)}


def many(count: int) -> State:
    return {f"expert.{n // 100}.w{n % 100}": torch.randn(64) for n in range(count)}


def nbytes(state: State) -> int:
    return sum(value.nbytes for value in state.values())
