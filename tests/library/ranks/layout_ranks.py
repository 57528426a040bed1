"""What each of four ranks does in the tests of parallel layouts. Rank 0 also plays one process."""

from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleLoopedBFS
from torch.nn.parallel import DistributedDataParallel

import treevault
from tests.library.ranks.ranks import play
from treevault.attrs import track, track_rng
from treevault.integrations.dcp import VaultReader, VaultWriter

LAYERS = 8
BATCH = torch.linspace(-1, 1, 8 * 6).reshape(8, 6)


class Net(nn.Module):
    """The given layers of one model, under the names that they have in the whole."""

    def __init__(self, seed, layers=range(LAYERS)):
        super().__init__()
        torch.manual_seed(seed)
        every = [nn.Linear(6, 6) for _ in range(LAYERS)]
        self.layers = nn.ModuleDict({str(number): every[number] for number in layers})

    def forward(self, x):
        for layer in self.layers.values():
            x = x + layer(x).tanh()
        return x


def groups(module):
    named = list(module.named_parameters())
    return [
        {"params": [p for name, p in named if "bias" not in name]},
        {"params": [p for name, p in named if "bias" in name], "weight_decay": 0},
    ]


def adam(module):
    return torch.optim.AdamW(groups(module), 0.01)


def full(value):
    return (value.full_tensor() if hasattr(value, "full_tensor") else value).tolist()


class Layout:
    """One way to spread the model over the ranks. `parts` and `optimizers` are this rank's."""

    def __init__(self, parts, optimizers=None):
        self.parts, self.optimizers = parts, optimizers or list(map(adam, parts))
        one = len(parts) == 1
        self.state = {
            "model": track(parts[0] if one else parts),
            "opt": track(self.optimizers[0] if one else self.optimizers),
            "step": 2,
        }

    def backward(self):
        self.parts[0](BATCH).square().mean().backward()

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()

    def values(self):
        """This rank's weights, moments and weight decays by name."""
        found = {}
        for part, optimizer in zip(self.parts, self.optimizers, strict=True):
            state = getattr(optimizer, "optim", optimizer).state
            decay = {p: g["weight_decay"] for g in optimizer.param_groups for p in g["params"]}
            for name, p in part.named_parameters():
                found[name] = [full(p), decay[p]]
                found |= {f"{name}/{key}": full(value) for key, value in state.get(p, {}).items()}
        return found


class Pipeline(Layout):
    def __init__(self, seed, ranks=4, each=1):
        mesh = grid(ranks, 4 // ranks)
        rank, count = mesh["outer"].get_local_rank(), ranks * each
        numbers, size = range(rank, count, ranks), LAYERS // count
        parts = [Net(seed, range(n * size, (n + 1) * size)) for n in numbers]
        for part in parts if ranks < 4 else ():
            fully_shard(part, mesh=mesh["inner"])
        super().__init__(parts)
        stages = [
            PipelineStage(part, n, count, torch.device("cpu"), group=mesh.get_group("outer"))
            for part, n in zip(parts, numbers, strict=True)
        ]
        loss = nn.functional.mse_loss
        self.first, self.last = rank == 0, rank == ranks - 1
        self.schedule = (
            ScheduleLoopedBFS(stages, 4, loss) if each > 1 else ScheduleGPipe(stages[0], 4, loss)
        )

    def backward(self):
        self.schedule.step(*[BATCH] * self.first, target=-BATCH if self.last else None)


class Experts(Layout):
    """Layers 0 and 1 are on every rank, and the others are experts that one rank holds."""

    def __init__(self, seed):
        super().__init__([Net(seed, [0, 1, *range(2 + dist.get_rank(), LAYERS, 4)])])

    def backward(self):
        first, second, *experts = self.parts[0].layers.values()
        x = first(BATCH)
        second(all_reduce(sum(expert(x) for expert in experts))).square().mean().backward()
        for parameter in (*first.parameters(), *second.parameters()):
            dist.all_reduce(parameter.grad)


class Zero(Layout):
    def __init__(self, seed):
        model = Net(seed)
        super().__init__(
            [model], [ZeroRedundancyOptimizer(groups(model), torch.optim.AdamW, lr=0.01)]
        )


class Fsdp1(Layout):
    def __init__(self, seed):
        cpu = torch.device("cpu")
        super().__init__([FullyShardedDataParallel(Net(seed), device_id=cpu, use_orig_params=True)])

    def values(self):
        whole = StateDictOptions(full_state_dict=True)
        weights, optimizer = get_state_dict(self.parts[0], self.optimizers[0], options=whole)
        decay = {n: g["weight_decay"] for g in optimizer["param_groups"] for n in g["params"]}
        found = {name: [full(value), decay[name]] for name, value in weights.items()}
        for name, state in optimizer["state"].items():
            found |= {f"{name}/{key}": full(value) for key, value in state.items()}
        return found


MESHES = {}


def grid(*shape):
    if shape not in MESHES:
        MESHES[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))
    return MESHES[shape]


LAYOUTS = {
    "pipeline": Pipeline,
    "looped": partial(Pipeline, each=2),
    "pipeline_fsdp": partial(Pipeline, ranks=2),
    "experts": Experts,
    "zero": Zero,
    "fsdp1": Fsdp1,
}


def opened(location, **options):
    return treevault.open(location, rank_timeout=60, **options)


def resume(name, location):
    """Save in one layout. Gives the values then, and whether a resume trains on alike."""
    job, fresh = LAYOUTS[name](0), LAYOUTS[name](1)
    job.train(2)
    with opened(location) as vault:
        pending = vault.save_async(name, job.state, step=2, process_group=dist.group.WORLD)
        saved = job.values()
        job.train(2)
        pending.result()
        vault.load(name, into=fresh.state, process_group=dist.group.WORLD)
    fresh.train(2)
    return {"saved": saved, "resumes": fresh.values() == job.values() != saved}


def across(location):
    """Load each layout's checkpoint in the next two layouts."""
    names, found = list(LAYOUTS), {}
    with opened(location) as vault:
        for number, name in enumerate(names):
            for other in (names[number - 1], names[number - 2]):
                job = LAYOUTS[other](1)
                vault.load(name, into=job.state, process_group=dist.group.WORLD)
                found[f"{name} {other}"] = job.values()
    return found


def by_dcp(location):
    """What DCP makes of a pipeline with FSDP2 in the layout of experts, and what we do."""
    job, theirs, ours = LAYOUTS["pipeline_fsdp"](0), Experts(1), Experts(1)
    job.train(2)
    flat, folder = StateDictOptions(flatten_optimizer_state_dict=True), f"{location}-dcp"

    def state(layout):
        return dict(
            zip("mo", get_state_dict(*layout.parts, layout.optimizers, options=flat), strict=True)
        )

    dcp.save(state(job), checkpoint_id=folder)
    dcp.load(loaded := state(theirs), checkpoint_id=folder)
    set_state_dict(
        *theirs.parts,
        theirs.optimizers,
        model_state_dict=loaded["m"],
        optim_state_dict=loaded["o"],
        options=flat,
    )
    with opened(location) as vault:
        vault.save("by-dcp", job.state)
        vault.load("by-dcp", into=ours.state, process_group=dist.group.WORLD)
    return ours.values() == theirs.values()


def outcome(call):
    try:
        return call()
    except treevault.TreevaultError as error:
        return f"{type(error).__name__}: {error}"


def misfits(location):
    rank, world = dist.get_rank(), dist.group.WORLD
    with opened(location) as vault:
        load = partial(vault.load, "pipeline", path="['model']", process_group=world)
        short, wrong = Net(1, [rank]), Net(1, [2 * rank, 2 * rank + 1])
        if rank == 2:
            wrong.layers["4"] = nn.Linear(6, 7)
        before = [full(p) for p in (*short.parameters(), *wrong.parameters())]
        return {
            "short": outcome(lambda: load(into=track(short))),
            "wrong": outcome(lambda: load(into=track(wrong))),
            "untouched": before == [full(p) for p in (*short.parameters(), *wrong.parameters())],
            "ignored": bool(load(into=track(short), extra="ignore")),
            "mixed": len(load(like=None if rank == 3 else short.state_dict())),
            "absent": outcome(lambda: vault.load("nothing", process_group=world)),
            "same_names": outcome(
                lambda: vault.save("failed", track(Net(rank, [0])), process_group=world)
            ),
        }


def buffers(location):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))

    model, again, in_pair, rank = make(), make(), make(), dist.get_rank()
    DistributedDataParallel(model)(BATCH * (1 + rank % 3)).sum().backward()
    with opened(location) as vault:
        vault.save("buffers", {"model": track(model), "rng": treevault.PerRank(track_rng())})
        vault.load("buffers", path="['model']", into=track(again))
        pair = grid(2, 2).get_group("inner")
        vault.load("buffers", path="['model']", into=track(in_pair), process_group=pair)
    return [full(each[1].running_var) for each in (model, again, in_pair)]


def side_by_side(location):
    """Two pairs save and load at once. Then the second reads, by DCP, what the first has saved."""
    rank, pair = dist.get_rank(), grid(2, 2).get_group("inner")
    with opened(location) as vault:
        run, found = f"pair{rank // 2}", []
        for _ in range(1 + rank // 2):
            tree = {f"w{rank}": rank, "own": treevault.PerRank(rank)}
            found.append(vault.save_async(run, tree, process_group=pair).result().ref)
        tree = vault.load(
            run, like={f"w{rank}": 0, "own": treevault.PerRank(0)}, process_group=pair
        )
        state = {"w": torch.zeros(2)}
        for step in (1, 2) if rank < 2 else ():
            writer = VaultWriter(vault, "trained", step=step)
            dcp.save({"w": torch.full((2,), step)}, storage_writer=writer, process_group=pair)
            if step == 1:
                dcp.load(state, storage_reader=VaultReader(vault, "trained"), process_group=pair)
        dist.barrier()
        if rank >= 2:
            dcp.load(state, storage_reader=VaultReader(vault, "trained"), process_group=pair)
        return [found, tree[f"w{rank}"], tree["own"].tree, full(state["w"])]


def shares(location):
    """One rank's share of a sharded model or optimizer is never a checkpoint."""
    sharded, zero, pair = LAYOUTS["pipeline_fsdp"](0), Zero(0), grid(2, 2).get_group("outer")
    with opened(location) as vault:
        found = [
            outcome(partial(vault.save, "failed", job.state, process_group=pair))
            for job in (sharded, zero)
        ]
        dist.barrier()
        dist.destroy_process_group()
        return found + [
            outcome(partial(vault.save, "failed", job.state)) for job in (sharded, zero)
        ]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    play(globals() | {name: partial(resume, name) for name in LAYOUTS})
