"""The names that the expressions use, built on a backend's `xp`.

On the device: the vectors `x`, `y`, `pos` (positive), `z` (complex), `mask` and `one` (of size 1),
three indices `idx`, the 0-d `s` and `k` (an integer), the matrices `m` and `spd`, the 3-d `t`, and
an `image` with its `kernel`. On the host: `hx`, `hidx`, `hmask` and the scalar `h0`.

`put` and `add` update a copy at an index, `grad` pulls ones back through a function, and
`rule(backward)` is the identity with that hand-written backward. For torch, `within` calls a
function in a context, `step` takes an optimiser's step, and `holds` raises unless a claim is true.
"""

import contextlib
import importlib
import warnings

import numpy as np

_MODULES = ("copy", "functools", "io", "itertools", "math", "operator", "pickle", "pprint")


def _values():
    rng = np.random.default_rng(3)
    shapes = {"x": 6, "y": 6, "one": 1, "m": (6, 6), "t": (2, 3, 4)}
    shapes |= {"image": (1, 2, 6, 6), "kernel": (2, 2, 3, 3)}
    drawn = {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    return drawn | {
        "pos": abs(drawn["y"]) + 1,
        "z": drawn["x"] + 1j * drawn["y"],
        "spd": drawn["m"] @ drawn["m"].T + 6 * np.eye(6, dtype="float32"),
        "mask": np.arange(6) % 2 == 0,
        "idx": np.array([1, 4, 1]),
        "s": np.array(1.5, "float32"),
        "k": np.array(2),
    }


class Scope:
    """Gives the names afresh for each run, since an array may remember that it was read."""

    def __init__(self, xp, dev):
        self.xp, self.dev = xp, dev
        self._values = _values()
        self._fixed = {name: importlib.import_module(name) for name in _MODULES}
        self._fixed |= {"np": np, "xp": xp, "dev": dev, "put": self.put, "add": self.add}
        self._fixed |= {"__name__": "expressions", **self.extras()}

    def fresh(self):
        arrays = {name: self.on_device(value) for name, value in self._values.items()}
        arrays |= {f"h{name}": self.on_host(self._values[name]) for name in ("x", "idx", "mask")}
        self.wait(arrays)
        return self._fixed | arrays | {"h0": self.on_host(np.float32(2))}

    def on_device(self, value):
        return self.xp.asarray(value.copy(), device=self.dev)

    def on_host(self, value):
        return value.copy()

    def extras(self):
        return {}

    def wait(self, result):
        """Wait for work that the host has yet to hand to the driver."""

    def counting_waits(self):
        """On a real GPU, give a list that ends up with an item for each time the host waited."""
        return contextlib.nullcontext([])

    def copy(self, array):
        return array.copy()

    def put(self, array, index, value):
        array = self.copy(array)
        array[index] = value
        return array

    def add(self, array, index, value):
        array = self.copy(array)
        array[index] += value
        return array


class TorchScope(Scope):
    def on_host(self, value):
        return self.xp.asarray(value.copy())

    def copy(self, array):
        return array.clone()

    @contextlib.contextmanager
    def counting_waits(self):
        import torch

        waits = []
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits += [w for w in caught if "called a synchronizing" in str(w.message)]

    def extras(self):
        import torch
        import torch.utils.checkpoint

        def grad(f, a, again=False):
            a = a if again else a.detach().requires_grad_()
            out = f(a)
            return torch.autograd.grad(out, a, torch.ones_like(out), create_graph=again)[0]

        def rule(backward):
            class Identity(torch.autograd.Function):
                @staticmethod
                def forward(ctx, a):
                    return a.clone()

                @staticmethod
                def backward(ctx, g):
                    return backward(g)

            return Identity.apply

        def within(context, f):
            with context:
                return f()

        def step(optimiser, a, scaled=False, **options):
            weight, scaler = torch.nn.Parameter(a.clone()), torch.amp.GradScaler(enabled=scaled)
            scaler.scale(weight.square().sum()).backward()
            scaler.step(getattr(torch.optim, optimiser)([weight], **options))
            scaler.update()

        def holds(claim):
            assert claim

        helpers = {"grad": grad, "rule": rule, "within": within, "step": step, "holds": holds}
        return {"torch": torch, "F": torch.nn.functional, **helpers}


class JaxScope(Scope):
    """Adds `cx`, an array committed to the `host`, and two functions that are compiled already."""

    def on_device(self, value):
        return self._jax.device_put(value.copy(), self.dev)

    def extras(self):
        import jax
        from jax.experimental import io_callback

        self._jax = jax

        def grad(f, a, again=False):
            out, pullback = jax.vjp(f, a)
            return pullback(jax.numpy.ones_like(out))[0]

        def rule(backward):
            identity = jax.custom_vjp(lambda a: a)
            identity.defvjp(lambda a: (a, None), lambda _, g: (backward(g),))
            return identity

        def like(a):
            return jax.ShapeDtypeStruct(a.shape, a.dtype)

        host, x = jax.devices("cpu")[0], self._values["x"]
        callback = jax.jit(lambda a: jax.pure_callback(np.sin, like(a), a))
        double = jax.jit(lambda a: a * 2)
        self.wait([callback(self.on_device(x)), double(x)])
        return {
            "jax": jax,
            "jnp": jax.numpy,
            "lax": jax.lax,
            "io_callback": io_callback,
            "host": host,
            "cx": jax.device_put(x, host),
            "grad": grad,
            "rule": rule,
            "like": like,
            "compiled_callback": callback,
            "compiled_double": double,
        }

    def wait(self, result):
        self._jax.block_until_ready(result)
        self._jax.effects_barrier()

    def put(self, array, index, value):
        return array.at[index].set(value)

    def add(self, array, index, value):
        return array.at[index].add(value)


SCOPE_OF = {"torch": TorchScope, "cupy": Scope, "jax": JaxScope}
