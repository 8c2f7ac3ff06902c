"""Time the neighbour searches on a CUDA device, beside what one would write in plain torch.

python -m benchmarks.gpu
"""

from functools import partial

import torch

from benchmarks.datasets import embeddings
from benchmarks.timing import fastest_times, print_header, print_row
from imbtrain import functional as fn

SHAPES = [(1000, 128), (20_000, 32), (100_000, 128), (100_000, 768), (500_000, 64)]
TILES = (2**24, 2**27, 2**30)  # the peer gets the best of these


def tiled_cdist(x, k, tile):
    """Each row's nearest others in float32, so not always the true ones."""
    parts = x.split(max(tile // len(x), 1))
    found = [torch.cdist(part, x).topk(k + 1, largest=False).indices for part in parts]
    return torch.cat(found)[:, 1:]


def plain_enn(x, y, tile):
    kept = (y == 1) | (y[tiled_cdist(x, 3, tile)].sum(1) < 2)
    return x[kept], y[kept]


def plain_smote(x, y, tile):
    rare = x[y == 1]
    neighbours, count = tiled_cdist(rare, 5, tile), len(x) - 2 * len(rare)
    anchor, which = (torch.randint(n, (count,), device=x.device) for n in (len(rare), 5))
    gap = torch.rand(count, 1, device=x.device)
    made = rare[anchor].lerp(rare[neighbours[anchor, which]], gap)
    return torch.cat([x, made]), torch.cat([y, y.new_ones(count)])


def finished(call):
    call()
    torch.cuda.synchronize()


def cell(ours, peer):
    calls = {"ours": ours} | {tile: partial(peer, tile) for tile in TILES}
    calls = {name: partial(finished, call) for name, call in calls.items()}
    calls["ours"](), calls[TILES[-1]]()  # loads the kernels
    times = fastest_times(calls, budget=0.2)
    own = times.pop("ours")
    return f"{1000 * own:.3g} ms, {min(times.values()) / own:.2f}x"


def main():
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    print_header("Rows", "Features", "knn", "enn", "smote")
    for shape in SHAPES:
        x, y = (torch.from_numpy(part).cuda() for part in embeddings(*shape))
        print_row(
            *shape,
            cell(partial(fn.knn, x), partial(tiled_cdist, x, 5)),
            cell(partial(fn.enn, x, y), partial(plain_enn, x, y)),
            cell(partial(fn.smote, x, y), partial(plain_smote, x, y)),
        )


if __name__ == "__main__":
    main()
