"""One rank of a real job: `python on_gloo.py FOLDER RANK`. It uses nothing of gradharness."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch_layers

RANKS = 2


def own_part(tensor, placement):
    if placement.startswith("shard"):
        tensor = tensor.chunk(RANKS, int(placement[6]))[dist.get_rank()]
    return tensor.clone(memory_format=torch.contiguous_format)


def main(folder, rank):
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    results = []
    for name, calls, paths, cotangent in torch.load(folder / "jobs.pt"):
        f, args, placements = torch_layers.example(getattr(torch_layers, name), **calls)
        parts = {p: own_part(a, placements.get(p, "")) for p, a in zip(paths, args, strict=True)}
        varying = {p: x.requires_grad_() for p, x in parts.items() if x.is_floating_point()}
        output = f(*parts.values())
        output.backward(own_part(cotangent, placements.get("output", "")))
        results.append((output.detach(), {path: x.grad for path, x in varying.items()}))
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
