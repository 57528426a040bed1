"""Fine-tune distilgpt2, save over HTTP, restart everything, and go on with the very same losses.

pip install ".[torch]" transformers
python examples/resume_torch.py          # --tiny downloads nothing
"""

import argparse
from contextlib import suppress

import interruption

import treevault
from treevault.attrs import track, track_rng

TEXT = (
    "A checkpoint is a promise that the work so far will not have to be done again. It holds the "
    "weights, the moments of the optimizer, the place in the schedule and the state of every "
    "random generator. Leave out one of them and the run that resumes is a different run. "
) * 4


def train(vault: treevault.Vault, run: str, until: int, options: argparse.Namespace) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

    torch.manual_seed(0)
    if options.tiny:
        config = GPT2Config(
            vocab_size=256, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        )
        model, tokens = AutoModelForCausalLM.from_config(config), list(TEXT.encode())
    else:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(TEXT).input_ids
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    state = {
        "model": track(model),
        "opt": track(optimizer),
        "lr": track(scheduler),
        "rng": track_rng(),
        "step": 0,
    }
    with suppress(treevault.NotFound):  # The first start.
        vault.load(run, into=state)

    losses, windows = [], torch.tensor(tokens).unfold(0, 32, 1)
    while state["step"] < until:
        batch = windows[torch.randint(len(windows), (2,))]
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        state["step"] += 1
        losses.append(loss.item())
    vault.save(run, state, step=state["step"], metrics={"loss": losses[-1]})
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a small random model")
    interruption.main(train, parser)
