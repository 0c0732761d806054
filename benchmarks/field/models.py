"""Stock models with their own losses: the verdict, a planted fault, and the cost in gradients.

    python benchmarks/field/models.py [--jobs N] [-k TEXT] [--no-faults] [--device D]
    python benchmarks/field/models.py --large    # ResNet-18 and GPT-2 at full size

Each model runs in float32 and bfloat16. A fault is a rule with a wrong factor, which is planted
after one layer, while right rules follow two others.
"""

import argparse
import functools
import multiprocessing
import os
import resource
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

from gradharness import CheckFailed, NotVerified, check, custom_vjp

NUMERIC = {"error", "value", "finite", "gradient", "linearity", "layout", "repeatable", "training"}
FACTORS = {"sign": -1.0, "zeros": 0.0, "1%": 1.01}
_TEXT = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def rule(name, factor):
    def identity(x):
        return x * 1

    identity.__name__ = name
    function = custom_vjp(identity)
    # Each rule needs a line of its own, which is what tells them apart.
    if name == "planted":
        function.backward(lambda g, x: g * factor)
    else:
        function.backward(lambda g, x: g * 1)
    return function


def text_model(name, head="CausalLM", **options):
    import torch
    import transformers

    config = getattr(transformers, f"{name}Config")(**_TEXT | options)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    ids = torch.randint(0, 256, (4, 64))
    return (lambda m, ids: m(input_ids=ids, labels=ids).loss), model, ids


def image_model(make, size=32, batch=4):
    import torch

    x, labels = torch.randn(batch, 3, size, size), torch.arange(batch)
    return (lambda m, x, y: torch.nn.functional.cross_entropy(m(x), y)), make(), x, labels


def vision(name, size=32, **options):
    import torchvision

    return image_model(lambda: torchvision.models.get_model(name, num_classes=10, **options), size)


def from_timm(name, **options):
    import timm

    return image_model(lambda: timm.create_model(name, num_classes=10, **options))


def graph_model():
    import torch
    import torch_geometric

    model = torch_geometric.nn.GAT(32, 64, 3, 8)
    x, edges = torch.randn(512, 32), torch.randint(0, 512, (2, 2048))
    loss = torch.nn.functional.cross_entropy
    return (lambda m, x, e, y: loss(m(x, e), y)), model, x, edges, torch.randint(0, 8, (512,))


def jax_model(kind):
    """Return a loss that takes the rules to put between its layers, and its arguments."""
    import equinox as eqx
    import jax
    import jax.numpy as jnp
    import optax
    from flax import linen, nnx

    key, labels = jax.random.key(0), jnp.arange(16) % 8
    x = jax.random.normal(key, (16, 32, 64))
    if kind == "equinox MLP":
        layers = [eqx.nn.MLP(64, 64, 128, 1, key=k) for k in jax.random.split(key, 3)]
        layers = (
            [eqx.filter(m, eqx.is_array) for m in layers],
            eqx.filter(layers[0], eqx.is_array, inverse=True),
        )
        parameters, static = layers

        def apply(p, h):
            return jax.vmap(jax.vmap(eqx.combine(p, static)))(h)
    elif kind == "nnx GRU":
        parameters = [nnx.RNN(nnx.GRUCell(64, 64, rngs=nnx.Rngs(i))) for i in range(3)]

        def apply(m, h):
            return m(h, initial_carry=jnp.zeros_like(h[:, 0]))
    else:
        attention = linen.Sequential([linen.LayerNorm(), linen.SelfAttention(4), linen.gelu])
        convolution = linen.Sequential([linen.Conv(64, (3,)), linen.GroupNorm(8), linen.relu])
        block = attention if kind == "linen attention" else convolution
        parameters, apply = [block.init(k, x) for k in jax.random.split(key, 3)], block.apply

    def loss(rules, parameters, h, labels):
        for p, after in zip(parameters, rules, strict=True):
            h = h + after(apply(p, h))
        logits = h.mean(1)[:, :8].astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return loss, parameters, x, labels


TORCH = {
    "Llama": lambda: text_model("Llama"),
    "Qwen3": lambda: text_model("Qwen3", head_dim=32),
    "Gemma2": lambda: text_model("Gemma2", head_dim=32),
    "Mixtral": lambda: text_model("Mixtral", num_local_experts=4, num_experts_per_tok=2),
    "GPT-2": lambda: text_model("GPT2"),
    "GPT-NeoX": lambda: text_model("GPTNeoX"),
    "BERT": lambda: text_model("Bert", "MaskedLM"),
    "DeBERTa": lambda: text_model("DebertaV2", "MaskedLM"),
    "T5": lambda: text_model(
        "T5", "Seq2SeqLM", d_ff=256, d_kv=32, num_decoder_layers=2, decoder_start_token_id=0
    ),
    "ShuffleNet": lambda: vision("shufflenet_v2_x0_5", 64),
    "SqueezeNet": lambda: vision("squeezenet1_1", 64),
    "ResNet": lambda: from_timm("test_resnet"),
    "ViT": lambda: from_timm("test_vit", img_size=32, patch_size=4),
    "ConvNeXt": lambda: from_timm("test_convnext"),
    "GAT": graph_model,
}
JAX = ["equinox MLP", "nnx GRU", "linen attention", "linen convolution"]
LARGE = {
    "ResNet-18": lambda: vision("resnet18", 64),
    "GPT-2 124M": lambda: text_model(
        "GPT2",
        vocab_size=50257,
        hidden_size=768,
        num_hidden_layers=12,
        num_attention_heads=12,
        max_position_embeddings=1024,
        intermediate_size=None,
    ),
}


def torch_call(name, dtype, factor):
    """Return the arguments of `check`, a function for one plain gradient, and the parameters."""
    import torch

    torch.manual_seed(0)
    f, model, *inputs = (TORCH | LARGE)[name]()
    dtype = getattr(torch, dtype)
    model, inputs = model.to(dtype), [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    if factor is not None:
        kinds = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.LayerNorm)
        layers = [
            m for m in model.modules() if isinstance(m, kinds) or type(m).__name__ == "Linear"
        ]
        for layer, which in zip((0, len(layers) // 2, -1), _rules(factor), strict=True):
            layers[layer].register_forward_hook(lambda _, __, y, which=which: which(y))

    def gradient():
        torch.autograd.grad(f(model, *inputs), [*model.parameters()], allow_unused=True)

    return (f, model, *inputs), gradient, sum(p.numel() for p in model.parameters())


def jax_call(name, dtype, factor):
    import jax
    import jax.numpy as jnp

    def is_float(x):
        return jnp.issubdtype(x.dtype, jnp.floating)

    loss, *args = jax_model(name)
    args = jax.tree.map(lambda x: x.astype(dtype) if is_float(x) else x, args)
    f = functools.partial(loss, _rules(factor) if factor is not None else [lambda h: h] * 3)

    def gradient():  # A test would compile its one gradient, too.
        jax.clear_caches()
        jax.block_until_ready(jax.jit(jax.grad(f, allow_int=True))(*args))

    return (f, *args), gradient, sum(x.size for x in jax.tree.leaves(args[0]) if is_float(x))


def _rules(factor):
    return rule("before", 1), rule("planted", factor), rule("after", 1)


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def gpu_peak():
    torch = sys.modules.get("torch")
    return torch.cuda.max_memory_allocated() if torch and torch.cuda.is_initialized() else 0


def measure(trial, device):
    """Return the verdict, whether the first finding names the planted rule, and the cost."""
    warnings.simplefilter("ignore")
    name, dtype, fault = trial
    args, gradient, count = (jax_call if name in JAX else torch_call)(
        name, dtype, FACTORS.get(fault)
    )
    unit = min(seconds(gradient) for _ in range(2 if name in JAX else 4))
    check(lambda x: 2 * x, args[-1] * 1.0, device=device)  # This loads the backend.
    memory, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    try:
        result = check(*args, device=device, allow="any")
    except (CheckFailed, NotVerified) as failure:
        result = failure.result
    spent = time.perf_counter() - started
    grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory), gpu_peak()
    if name in LARGE and result.outcome == "passed":  # The first has loaded the GPU's libraries.
        again = seconds(lambda: check(*args, device=device, allow="any"))
        print(f"{name}, checked a second time: {again:.1f} s", flush=True)
    found = [one for one in result.findings if one.check in NUMERIC]
    undecided = result.outcome == "skipped" or "inconclusive" in result.checks.values()
    verdict = "failed" if found else "not verified" if undecided else "passed"
    named = bool(found) and found[0].culprit == "the rule of planted"
    said = found[0].message.splitlines()[0] if found else result.reason or ""
    return verdict, named, spent, spent / unit, [size / count for size in grown], said


def run(trials, jobs, device):
    """Yield each trial with its measurements, and print those that are not as they should be."""
    if jobs > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    context = multiprocessing.get_context("spawn")
    large = trials[0][0] in LARGE  # Peak memory is a process's own.
    with ProcessPoolExecutor(jobs, context, max_tasks_per_child=1 if large else None) as pool:
        rows = pool.map(functools.partial(measure, device=device), trials)
        for trial, row in zip(trials, rows, strict=True):
            verdict, named, spent, cost, (host, gpu), said = row
            expected = named if trial[2] else verdict == "passed"
            memory = f", {host:.0f} + {gpu:.0f} bytes a parameter (host + GPU)" if large else ""
            label = " ".join(filter(None, trial))
            print(f"{label:34}{verdict:13}{spent:6.1f} s {cost:6.0f} gradients{memory}", flush=True)
            if not expected:
                print(f"    {said[:300]}", flush=True)
            yield trial, row


def summarise(rows):
    right = [row for trial, row in rows if not trial[2]]
    wrong = [row for trial, row in rows if trial[2]]
    for what, group in (("right models", right), ("planted faults", wrong)):
        if group:
            counts = {
                v: sum(row[0] == v for row in group) for v in ("passed", "failed", "not verified")
            }
            costs = [row[3] for row in group]
            print(f"{len(group)} {what}: {counts}, {sum(row[1] for row in group)} named;", end=" ")
            print(f"gradients' time: median {statistics.median(costs):.0f}, most {max(costs):.0f}")


def trials_of(text="", *, faults=True):
    models = [(name, dtype) for name in (*TORCH, *JAX) for dtype in ("float32", "bfloat16")]
    trials = [(*model, fault) for model in models for fault in (None, *(FACTORS if faults else ()))]
    return [trial for trial in trials if text in " ".join(filter(None, trial))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("-k", default="", help="only the trials whose name contains this")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-faults", action="store_true")
    parser.add_argument("--large", action="store_true")
    given = parser.parse_args()
    chosen = trials_of(given.k, faults=not given.no_faults)
    if given.large:
        chosen = [(name, "float32", None) for name in LARGE if given.k in name]
    summarise(list(run(chosen, given.jobs, given.device)))
