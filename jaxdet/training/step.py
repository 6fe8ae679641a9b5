"""The training step: one jitted AdamW update, with the batch sharded across devices."""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdet.detectors import Detector
from jaxdet.errors import InputError
from jaxdet.structures import Batch
from jaxdet.training import distributed
from jaxdet.training.options import Options
from jaxdet.training.packing import (
    DEFAULT_THRESHOLD,
    PackedGroups,
    ParameterGroups,
    pack_groups,
    repack_tree,
    unpack_groups,
)

_MAX_GRADIENT_NORM = 5.0
_PRETRAINED_BACKBONE_RATE = 0.25


class State(NamedTuple):
    """The arrays that a training step updates.

    Attributes:
        weights: The trainable weights of the groups "backbone" and "heads". Each group is a list: one vector that
            concatenates the small arrays, which are slow to compile separately, followed by the large arrays, which are
            slow to copy.
        moments: The optax optimizer state.
    """

    weights: PackedGroups
    moments: optax.OptState


def batch_losses(detector: Detector, key: jax.Array, batch: Batch) -> dict[str, jax.Array]:
    """Computes each term of a detector's `loss` as a scalar mean over `batch`. `key` is split among the images.

    Example:
        >>> def compute_loss(weights, key, batch):  # for `jax.grad`, after nnx.split(detector, nnx.Param, ...)
        ...     return sum(batch_losses(nnx.merge(graph, weights, constants), key, batch).values())
    """
    if not isinstance(batch, Batch) or np.ndim(batch.images) != 4:
        raise InputError(
            "batch_losses takes (detector, key, batch), with a jaxdet.training.Batch of [B, H, W, 3] images"
        )
    return _compute_mean_losses(detector, jax.random.split(key, len(batch.images)), batch)


def _compute_mean_losses(detector: Detector, keys: jax.Array, batch: Batch) -> dict[str, jax.Array]:
    def compute_image_losses(key: jax.Array, example: Batch) -> dict[str, jax.Array]:
        return detector.loss(key, example.images, example.objects, example.proposals, size=example.sizes)

    return jax.tree.map(jnp.mean, jax.vmap(compute_image_losses)(keys, batch))


class Optimiser:
    """AdamW with gradient clipping on a detector's `nnx.Param` variables. The detector itself is never modified.

    Attributes:
        mesh: The devices that a batch is sharded across: as many as divide `options.batch_size`. The state is
            replicated on each.
        constants: The detector's non-trainable variables, replicated on those devices.
        update: The jitted function of `(state, constants, batch, number, learning_rate)` that `step` calls.
    """

    def __init__(self, detector: Detector, options: Options) -> None:
        backbone_filter = nnx.All(nnx.Param, lambda path, _: path[0] == "backbone")
        backbone_parameters, head_parameters, constants = nnx.state(detector, backbone_filter, nnx.Param, ...)
        self._graphdef = nnx.graphdef(detector)
        self._original_constants = constants
        self.mesh = distributed.create_batch_mesh(options.batch_size or distributed.get_default_batch_size())
        self._replicated_sharding = NamedSharding(self.mesh, P())
        self.constants = jax.device_put(constants, self._replicated_sharding)

        groups = {"backbone": backbone_parameters, "heads": head_parameters}
        self._initial_groups = {name: group for name, group in groups.items() if len(group)}
        if not self._initial_groups:
            raise InputError("the detector has no nnx.Param to train")
        self._rate_multipliers = {"backbone": _get_backbone_rate(detector, options), "heads": 1}
        self._seed = options.seed
        self._optimizer = optax.chain(
            optax.clip_by_global_norm(_MAX_GRADIENT_NORM),
            optax.adamw(1.0, b2=0.99, weight_decay=options.weight_decay),
        )
        # Do not donate `state` on CPU: XLA uses non-aliased output buffers as temporaries, which avoids page faults.
        is_cpu = self.mesh.devices.flat[0].platform == "cpu"
        self.update = jax.jit(self._update_state, donate_argnums=() if is_cpu else 0)

    def init(self) -> State:
        """Returns the state before the first step."""
        weights = jax.device_put(pack_groups(self._initial_groups, np), self._replicated_sharding)
        optimizer_state = jax.jit(self._optimizer.init, out_shardings=self._replicated_sharding)(weights)
        return State(weights, optimizer_state)

    def step(self, state: State, batch: Batch, number: int, learning_rate: float) -> tuple[State, dict[str, jax.Array]]:
        """Runs one training step.

        Args:
            state: The current state. Its buffers may be donated, so do not use it afterwards.
            batch: The images and their targets. With several processes, each passes its shard of the batch.
            number: The index of the step, from which its random key is derived.
            learning_rate: The learning rate of this step.

        Returns:
            The next state, and the loss terms before the update, with the gradient's global norm as "gradient".
        """
        batch = jax.make_array_from_process_local_data(NamedSharding(self.mesh, P(distributed.BATCH_AXIS)), batch)
        return self.update(state, self.constants, batch, np.int32(number), np.float32(learning_rate))

    def detector(self, weights: PackedGroups) -> Detector:
        """Returns a new detector with a copy of a state's `weights`."""
        host_weights = jax.tree.map(np.array, weights)
        groups = jax.device_put(unpack_groups(host_weights, self._initial_groups))
        return self._merge_detector(groups, self._original_constants, copy=True)

    def stored(self, state: State) -> State:
        """Converts `state` to the layout of checkpoints: on the host, with each group in one vector."""
        return repack_tree(state, self._initial_groups, old_threshold=DEFAULT_THRESHOLD, new_threshold=math.inf)

    def restored(self, stored: State) -> State:
        """Converts a result of `stored` back to a state on the devices."""
        state = repack_tree(stored, self._initial_groups, old_threshold=math.inf, new_threshold=DEFAULT_THRESHOLD)
        return jax.device_put(state, self._replicated_sharding)

    def _update_state(
        self, state: State, constants: nnx.State, batch: Batch, number: jax.Array, learning_rate: jax.Array
    ) -> tuple[State, dict[str, jax.Array]]:
        step_key = jax.random.fold_in(jax.random.key(self._seed), number)
        image_keys = jax.random.split(step_key, len(batch.images))
        compute_gradients = jax.shard_map(
            self._compute_shard_gradients,
            mesh=self.mesh,
            in_specs=(P(), P(), P(distributed.BATCH_AXIS), P(distributed.BATCH_AXIS)),
            out_specs=P(),
            check_vma=False,
        )
        gradients, losses = compute_gradients(state.weights, constants, image_keys, batch)
        updates, optimizer_state = self._optimizer.update(gradients, state.moments, state.weights)
        scaled_updates = {
            name: optax.tree.scale(learning_rate * self._rate_multipliers[name], group_updates)
            for name, group_updates in cast(PackedGroups, updates).items()
        }
        weights = cast(PackedGroups, optax.apply_updates(state.weights, scaled_updates))
        return State(weights, optimizer_state), losses | {"gradient": optax.tree.norm(gradients)}

    def _compute_shard_gradients(
        self, weights: PackedGroups, constants: nnx.State, keys: jax.Array, batch: Batch
    ) -> tuple[PackedGroups, dict[str, jax.Array]]:
        """Differentiates one device's shard of the batch, and averages the gradients and losses over all devices."""

        def compute_total_loss(groups: ParameterGroups) -> tuple[jax.Array, dict[str, jax.Array]]:
            losses = _compute_mean_losses(self._merge_detector(groups, constants), keys, batch)
            return jnp.stack(list(losses.values())).sum(), losses

        gradients, losses = jax.grad(compute_total_loss, has_aux=True)(unpack_groups(weights, self._initial_groups))
        packed_gradients = pack_groups(gradients, jnp)
        if self.mesh.size == 1:  # `pmean` would copy the arrays even on one device.
            return packed_gradients, losses
        return lax.pmean((packed_gradients, losses), distributed.BATCH_AXIS)

    def _merge_detector(self, groups: ParameterGroups, constants: nnx.State, *, copy: bool = False) -> Detector:
        groups = jax.tree.map(lambda weight, initial: weight.astype(initial.dtype), groups, self._initial_groups)
        return nnx.merge(self._graphdef, *groups.values(), constants, copy=copy)


def _get_backbone_rate(detector: Detector, options: Options) -> float:
    if options.backbone_rate is not None:
        return options.backbone_rate
    is_pretrained = getattr(detector.backbone, "frozen_stride", 0) > 0
    return _PRETRAINED_BACKBONE_RATE if is_pretrained else 1
