"""A trainer publishes bfloat16 weights at each step, and two workers follow with equal logits.

pip install ".[torch]" transformers
python examples/follow_policy.py          # --tiny downloads nothing
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
from typing import Any

import interruption

import treevault
from treevault.attrs import track

PROMPT = list(b"A policy that has just learned something tells its workers at once.")


def make_model(tiny: bool) -> Any:
    from transformers import AutoModelForCausalLM, GPT2Config

    if not tiny:
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    sizes = {"vocab_size": 256, "n_embd": 128, "n_layer": 1, "n_head": 2}
    return AutoModelForCausalLM.from_config(
        GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    ).eval()


def logits_digest(policy: Any) -> str:
    import torch

    with torch.no_grad():
        logits = policy(torch.tensor([PROMPT])).logits
    return hashlib.sha256(logits.float().numpy().tobytes()).hexdigest()[:12]


def work(url: str, options: argparse.Namespace) -> None:
    policy = make_model(options.tiny).bfloat16()
    with treevault.open(url) as vault:
        for checkpoint in vault.follow("policy", into=track(policy), timeout=600):
            print(logits_digest(policy), flush=True)  # A real worker would generate here.
            if checkpoint.step == options.steps:
                break


def train(vault: treevault.Vault, workers: list[Any], options: argparse.Namespace) -> bool:
    """Train in float32 and publish in bfloat16, where a small step changes few numbers."""
    import torch

    model, policy = make_model(options.tiny), make_model(options.tiny).bfloat16()
    optimizer, tokens = torch.optim.AdamW(model.parameters(), lr=1e-6), torch.tensor([PROMPT])
    agree = True
    print(f"step  stored   {'trainer':<14}workers")
    for step in range(1, options.steps + 1):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        policy.load_state_dict(model.state_dict())
        saved = vault.save_async("policy", track(policy), step=step).result()
        ours = logits_digest(policy)
        theirs = [worker.stdout.readline().strip() for worker in workers]
        print(f"{step:<6}{saved.new_bytes / saved.nbytes:<9.2%}{ours:<14}{'  '.join(theirs)}")
        agree &= theirs == [ours] * len(workers)
    return agree


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        work(options.worker, options)
        sys.exit()
    with tempfile.TemporaryDirectory() as data, interruption.serving(data) as url:
        command = [sys.executable, *sys.argv, "--worker", url]
        workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
        try:
            with treevault.open(url) as vault:
                agree = train(vault, workers, options)
        finally:
            for worker in workers:
                worker.terminate()
                worker.wait()
    if not agree:
        sys.exit("The logits differ.")
    print("The workers' logits are the trainer's, bit for bit.")
