"""What each of two ranks does in the test of a group that follows a run."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import treevault
from tests.library.ranks.ranks import play


def follow(location):
    """Both ranks have half of "sharded", and only rank 1 has "head". Rank 0 is the trainer too."""
    rank, whole = dist.get_rank(), torch.zeros(256, 256)
    sharded = distribute_tensor(whole.clone(), init_device_mesh("cpu", (2,)), [Shard(0)])
    target, seen = {"sharded": sharded} | ({"head": torch.zeros(2)} if rank else {}), []
    with treevault.open(location) as vault:
        follower = vault.follow("run", into=target, timeout=0, process_group=dist.group.WORLD)
        seen.append(follower.fetch())
        for step in (1, 2):
            whole[:, step] = torch.arange(256)
            if not rank:
                vault.save(
                    "run", {"sharded": whole, "head": torch.full((2,), 1.0 * step)}, step=step
                )
            update = follower.fetch()
            update.apply()
            seen += [update.checkpoint.step, torch.equal(sharded.full_tensor(), whole)]
        return [*seen, follower.fetch(), target["head"].tolist() if rank else None]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    play(globals())
