"""Turns a host's rows into global `jax.Array`s."""

from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from meshfeed.core.errors import DataError
from meshfeed.core.stacking import map_leaves
from meshfeed.core.views import is_numeric, show
from meshfeed.mesh.dispatcher import Dispatcher, cut_to_rank


class DevicePlacement:
    """Places batches that hold this host's logical rows or, if `whole`, everyone's."""

    def __init__(self, dispatcher: Dispatcher, *, whole: bool) -> None:
        self.dispatcher, self.layout, self.whole = dispatcher, dispatcher.layout, whole
        everything = np.arange(self.layout.physical_shape[-1])
        self._held = everything if whole else dispatcher.rows_on()
        self._real = self.layout.real(self._held)
        self._specs: dict[Any, Any] = {}
        self._expected: list[Any] = []

    def expect(self, specs: list[Any]) -> list[Any]:
        """Fix the specs that batches must match, unless an earlier batch has; returns those in force."""
        self._expected = self._expected or specs
        return self._expected

    def spec_of(self, batch: Any) -> Any:
        """The physical batch as `ShapeDtypeStruct`s, from a host batch with any number of rows."""
        try:
            shardings = jax.tree.broadcast(self.dispatcher.shardings, batch)
        except ValueError as error:
            raise ValueError(
                f"`sharding` is a tree that does not match the batch, {jax.tree.structure(batch)}. Give it one "
                "entry for each field, `row_mask` included, or pass a single sharding."
            ) from error
        return jax.tree.map_with_path(self._leaf_spec, batch, shardings)

    def _leaf_spec(self, path: Any, leaf: Any, sharding: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
        array, name, lead = np.asarray(leaf), f"batch{keystr(path)}", self.layout.axis + 1
        dtype = jax.dtypes.canonicalize_dtype(array.dtype) if is_numeric(array.dtype) else None
        if dtype is None or (array.dtype.kind == "c" and dtype != array.dtype):
            raise DataError(
                f"{name} holds {show(array.flat[0]) if array.size else array.dtype}, which a device cannot hold "
                "as it is. Convert it with `tokenize`, `decode_image` or `map`, or drop it with `select`."
            )
        shape = array.shape
        if not self.whole or shape[:lead] == self.layout.shape:
            shape = self.layout.physical_shape + shape[lead:]
        sharding = cut_to_rank(sharding, len(shape))
        try:
            sharding.shard_shape(shape)
        except ValueError as error:
            raise ValueError(
                f"{name} has the shape {shape}, which does not divide over {sharding}."
            ) from error
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def place(self, batch: Any) -> Any:
        """The global batch. Its copies to the devices are under way when this returns."""
        leaves, structure = jax.tree.flatten(batch)
        arrays = [np.asarray(leaf) for leaf in leaves]
        kind = structure, tuple((array.shape, array.dtype) for array in arrays)
        if kind not in self._specs:
            self._specs[kind] = jax.tree.leaves_with_path(self._checked(self.spec_of(batch)))
        placed = [self._put(array, *entry) for array, entry in zip(arrays, self._specs[kind], strict=True)]
        return structure.unflatten(placed)

    def _checked(self, spec: Any) -> Any:
        allowed = self.expect([spec])
        if spec not in allowed:
            found, wanted = _describe(spec), _describe(allowed[0])
            name = next((name for name in found | wanted if found.get(name) != wanted.get(name)), "")
            raise DataError(
                f"Devices need the same shapes and types at every step, but batch{name} is "
                f"{found.get(name, 'missing')} here and {wanted.get(name, 'missing')} in the loader's spec. "
                "Use `pad`, `pack` or `bucket` for lengths, and `map` for one type."
            )
        return spec

    def _put(self, array: np.ndarray, path: Any, spec: jax.ShapeDtypeStruct) -> jax.Array:
        if array.dtype != spec.dtype:
            array = _narrow(array, spec.dtype, path)
        if self.layout.pads:
            array = self.layout.pad(array, self._real)
        if array.shape == spec.shape:
            return jax.make_array_from_callback(
                spec.shape, spec.sharding, array.__getitem__, dtype=spec.dtype
            )
        axis = self.layout.axis

        def shard(index: Any) -> np.ndarray:
            start, stop, _ = index[axis].indices(spec.shape[axis])
            first = int(self._held.searchsorted(start))
            return array[(*index[:axis], slice(first, first + stop - start), *index[axis + 1 :])]

        return jax.make_array_from_callback(spec.shape, spec.sharding, shard, dtype=spec.dtype)


def host_spec(batch: Any, leading: tuple[int, ...]) -> Any:
    """The spec of a NumPy batch, with other sizes on its first axes."""
    return map_leaves(
        lambda x: jax.ShapeDtypeStruct(leading + np.shape(x)[len(leading) :], np.asarray(x).dtype), batch
    )


def _narrow(array: np.ndarray, dtype: np.dtype, path: Any) -> np.ndarray:
    if dtype.kind in "iu" and array.size:
        for value in (array.min(), array.max()):
            if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                raise DataError(
                    f"batch{keystr(path)} holds {value}, which JAX would silently truncate to {dtype}. Turn on "
                    "`jax_enable_x64`, split the value in two with `map`, or drop the field with `select`."
                )
    return array.astype(dtype)


def _describe(spec: Any) -> dict[str, str]:
    return {keystr(path): f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in jax.tree.leaves_with_path(spec)}
