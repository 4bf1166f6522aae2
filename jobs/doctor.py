"""`real-hpc doctor`'s check of the collectives that the engine uses, on every rank of a job."""

import sys

from real_hpc.errors import UserError
from real_hpc.run_folder import RunFolder
from real_hpc.runtime.attempt import Attempt
from real_hpc.runtime.supervisor import recorded_failures


def main(folder: RunFolder) -> None:
    attempt = Attempt.from_environment(folder, "doctor")
    with recorded_failures(attempt):
        import torch
        import torch.distributed as dist

        from real_hpc.backend.collectives import all_gather, all_reduce, exchange, reduce_scatter
        from real_hpc.runtime.control import barrier, join_ranks

        config, rank, world = folder.read_config(), attempt.rank, attempt.world_size
        device, _store = join_ranks(attempt, config)
        ranks = torch.arange(world, dtype=torch.float32, device=device)
        own, summed, gathered = ranks[rank : rank + 1], ranks.clone(), torch.empty_like(ranks)
        scattered, received = own.clone(), own.clone()
        group = dist.group.WORLD
        assert group is not None
        all_reduce(summed, group)
        all_gather(gathered, own, group)
        reduce_scatter(scattered, ranks, group)
        if world > 1:
            exchange(
                [
                    dist.P2POp(dist.isend, own, (rank + 1) % world),
                    dist.P2POp(dist.irecv, received, (rank - 1) % world),
                ]
            )
        checks = {
            "all-reduce": summed.equal(world * ranks),
            "all-gather": gathered.equal(ranks),
            "reduce-scatter": scattered.equal(world * own),
            "send": received.item() == (rank - 1) % world,
        }
        if wrong := [name for name, right in checks.items() if not right]:
            raise UserError(f"wrong results from {', '.join(wrong)}")
        barrier(device)


if __name__ == "__main__":
    main(RunFolder(sys.argv[1]))
