"""Does `sim` give a real GPU's verdict on calls into public libraries?

    python benchmarks/field/agreement.py [--jobs N] [-k TEXT] [--record FILE]

Each line of calls.txt holds the arguments of one `check`. A verdict is the outcome and the
failed checks. On a GPU, `--record benchmarks/field/verdicts.tsv` records them again. With no
GPU visible, they are compared with that file.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import re
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from gradharness import CheckFailed, NotVerified, check

HERE = Path(__file__).parent
MODULES = {
    "T": "transformers",
    "K": "kornia",
    "G": "torch_geometric",
    "gp": "gpytorch",
    "tv": "torchvision",
    "timm": "timm",
    "L": "liger_kernel.transformers.functional",
    "fla": "fla.ops",
    "flam": "fla.modules",
}
_SMALL = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 16}
_SMALL |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}


def model(name, **options):
    """Return a one-layer model of transformers', as `check`'s f, module and tokens."""
    import transformers

    config = getattr(transformers, f"{name}Config")(**_SMALL | options)
    module = transformers.AutoModel.from_config(config).eval()
    return lambda m, ids: m(input_ids=ids).last_hidden_state, module, torch.tensor([[3, 5, 7, 4]])


def padded(name):
    _, module, ids = model(name)
    mask = torch.tensor([[1, 1, 1, 0]])
    return lambda m, i, a: m(input_ids=i, attention_mask=a).last_hidden_state, module, ids, mask


def conv(layer, *extra):
    return layer, torch.randn(5, 4), edges(), *extra


def edges():
    return torch.tensor([[0, 1, 2, 3, 4, 0, 2], [1, 2, 3, 4, 0, 2, 4]])


def kernel(module):
    return lambda m, a, b: m(a, b).to_dense(), module, torch.randn(4, 2), torch.randn(3, 2)


def boxes(count=3):
    corner = torch.rand(count, 2) * 3
    return torch.cat([corner, corner + 1 + torch.rand(count, 2) * 3], 1)


def half(f, *args):
    """Return the call with its floating-point tensors and modules in bfloat16."""

    def narrow(x):
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return x.bfloat16() if is_float or isinstance(x, torch.nn.Module) else x

    return tuple(map(narrow, (f, *args)))


def heads(count=3):
    """Return queries, keys and values for linear attention."""
    return [torch.nn.functional.normalize(torch.randn(1, 20, 1, 16), dim=-1) for _ in range(count)]


def gate(*shape):
    return -torch.rand(1, 20, 1, *shape) / 4


def names(source):
    """Return the names that a call uses. Only the libraries that it mentions are imported."""
    helpers = {
        f.__name__: f for f in (model, padded, conv, edges, kernel, boxes, half, heads, gate)
    }
    modules = {
        k: importlib.import_module(v) for k, v in MODULES.items() if re.search(rf"\b{k}\.", source)
    }
    return (
        helpers
        | modules
        | {
            "torch": torch,
            "nn": torch.nn,
            "F": torch.nn.functional,
            "rand": torch.rand,
            "randn": torch.randn,
            "image": functools.partial(torch.rand, 1, 3, 8, 8),
            "spd": lambda: (a := torch.randn(4, 4)) @ a.T + 4 * torch.eye(4),
            "__name__": "calls",
        }
    )


def verdict(source):
    """Return the outcome with the failed checks, the first thing said, and the CPU time."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    scope = names(source) | {"arguments": lambda *args, **options: (args, options)}
    args, options = eval(f"arguments({source})", scope)
    started = time.process_time()
    try:
        result = check(*args, **options)
    except (CheckFailed, NotVerified) as failure:
        result = failure.result
    failed = sorted({found.check for found in result.findings})
    first = {found.check: found.message for found in reversed(result.findings)}
    said = " / ".join(text.splitlines()[0][:110] for text in first.values()) or result.reason or ""
    return (
        " ".join([result.outcome, *failed]),
        " ".join(said.split()),
        time.process_time() - started,
    )


def verdicts(calls, jobs):
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from zip(calls, pool.map(verdict, calls), strict=True)


def record(calls, jobs, file):
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "sim"
    with file.open("w", buffering=1) as table:
        table.write(f"call\tverdict on {device}, torch {torch.__version__}\tfirst message\n")
        for source, (found, said, _) in verdicts(calls, jobs):
            table.write(f"{source}\t{found}\t{said}\n")


def compared(calls, jobs):
    """Yield each call with its verdict on `sim`, the GPU's, and the CPU time. Print differences."""
    if torch.cuda.is_available():
        raise SystemExit("hide the GPU with CUDA_VISIBLE_DEVICES=, or give --record")
    heading, *rows = (HERE / "verdicts.tsv").read_text().splitlines()
    print(f"{len(calls)} calls, against the", heading.split("\t")[1])
    recorded = {source: gpu for source, gpu, _ in (row.split("\t") for row in rows)}
    for source, (found, said, spent) in verdicts(calls, jobs):
        if found != (gpu := recorded[source]):
            print(f"{source}\n  GPU: {gpu}\n  sim: {found}: {said}", flush=True)
        yield source, found, gpu, spent


def compare(calls, jobs):
    counts = Counter()
    for _, found, gpu, _ in compared(calls, jobs):
        counts[found.split()[0]] += 1
        counts["agree with the GPU"] += found == gpu
        counts["green where the GPU is red"] += found == "passed" and gpu.startswith("failed")
        counts["red where the GPU is green"] += gpu == "passed" and found.startswith("failed")
    for what, count in counts.items():
        print(f"{count:4} {what}")


def libraries(text=""):
    """Return the library of each call that contains `text`."""
    found = {}
    for line in (HERE / "calls.txt").read_text().splitlines():
        if line.startswith("["):
            library = line.strip("[]")
        elif line and text in line:
            found[line] = library
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("-k", default="", help="only the calls that contain this")
    parser.add_argument("--record", type=Path, metavar="FILE")
    given = parser.parse_args()
    chosen = list(libraries(given.k))
    record(chosen, given.jobs, given.record) if given.record else compare(chosen, given.jobs)
