import dataclasses

import jax
import jax.numpy as jnp

from gradharness.core.trees import flatten


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    activation: str


jax.tree_util.register_dataclass(Layer, ["weight"], ["activation"])


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, *parts):
        self._parts, self.cached = parts, jnp.zeros(1)

    def tree_flatten(self):
        return self._parts, None

    @classmethod
    def tree_unflatten(cls, _, parts):
        return cls(*parts)


def test_a_pytree_opens_as_jax_opens_it_with_readable_paths(backend, x):
    flat = flatten(Pair(Layer(x, "relu"), {"b": x}), backend, "model")
    assert flat.paths == ["model[0].weight", "model[1].b"]
    layer, rest = flat.rebuild([1, 2])._parts
    assert (layer, rest) == (Layer(1, "relu"), {"b": 2})


def test_a_key_travels_as_its_bits(backend):
    key = jax.random.key(7, impl="rbg")
    flat = flatten(key, backend, "key")
    assert (flat.paths, flat.arrays[0].dtype) == (["key.key_data"], "uint32")
    assert flat.rebuild(flat.arrays) == key


def test_a_declared_struct_passes_through_jit(backend, x):
    cls = dataclasses.make_dataclass("Model", ["scale", "axis"])
    for _ in range(2):
        backend.declare_struct(cls, ["axis"])
    assert jax.jit(lambda model: model.scale.sum(axis=model.axis))(cls(x, 0)) == 6
