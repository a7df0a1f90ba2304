"""The identity of a problem: a hash of the jaxprs of its functions, and a fingerprint of its data.

A function can read variables that change while the function object stays the same. Each `Problem`
therefore traces its functions, and the hash is part of every compilation cache key.
"""

import dataclasses
import uuid
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PyTree, UInt32

from ..common.closures import ClosureSnapshot, discard_stale_conversions
from ..common.compilation import compute_signature, evaluate_shapes
from ..common.hashing import JaxprHash, combine_hashes, hash_arrays, hash_function
from ..common.settings import use_library_settings
from .data import Stream
from .lower_term import LowerTerm
from .model_state import call

if TYPE_CHECKING:
    from .problem import Problem

_MAX_CACHED_EXAMPLES = 64
_MAX_CACHED_SNAPSHOTS = 8
# The hash of each live problem that has been used, by id and then by jax_enable_x64.
_PROGRAM_HASHES: dict[int, dict[bool, "ProgramHash"]] = {}
# The shapes of one sample of each level, by the signature of the data.
_EXAMPLES: dict[Any, PyTree] = {}


@dataclasses.dataclass(frozen=True)
class ProgramHash:
    """The hash of a problem's functions, as a static field of the problem.

    Attributes:
        digest: The hash of their jaxprs.
        nonce: A unique value if they close over tracers, so that no executable is shared.
        tracers: Weak references to those tracers.
        origin: A weak reference to the problem that was traced.
        snapshots: The cache of `hash_run_functions`.
    """

    digest: str = ""
    nonce: str = ""
    tracers: tuple[Any, ...] = dataclasses.field(default=(), compare=False, repr=False)
    origin: Any = dataclasses.field(default=None, compare=False, repr=False)
    snapshots: list[Any] = dataclasses.field(default_factory=list, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramHash, (self.digest, self.nonce)

    def is_outdated(self) -> bool:
        """Return whether the functions of the traced problem now trace to other jaxprs."""
        problem = None if self.origin is None else self.origin()
        return problem is not None and hash_problem(problem).digest != self.digest


def get_program_hash(problem: "Problem") -> ProgramHash:
    """Return the hash of `problem` as of the first call for this object."""
    x64 = bool(jax.enable_x64.value)
    if (program_hash := _PROGRAM_HASHES.get(id(problem), {}).get(x64)) is not None:
        return program_hash
    digest, tracers = hash_problem(problem)
    nonce = uuid.uuid4().hex if tracers or not digest else ""
    references = tuple(map(weakref.ref, tracers))
    program_hash = ProgramHash(digest, nonce, references, weakref.ref(problem))
    if not tracers:
        if id(problem) not in _PROGRAM_HASHES:
            weakref.finalize(problem, _PROGRAM_HASHES.pop, id(problem), None)
        _PROGRAM_HASHES.setdefault(id(problem), {})[x64] = program_hash
    return program_hash


def hash_problem(problem: "Problem") -> JaxprHash:
    """Trace and hash the functions of `problem`. The digest is empty if tracing fails."""
    discard_stale_conversions(problem)
    return _hash_if_traceable(lambda: _hash_problem_functions(problem))


def hash_run_functions(
    problem: "Problem", functions: PyTree, compute_hash: Callable[[], JaxprHash]
) -> str:
    """Return a cache key for the functions of a run on `problem`, such as its metrics.

    `compute_hash` traces them. It is called once per problem, and again whenever a Python value
    that is reachable from `functions` has changed.
    """
    snapshots, current = problem.program_hash.snapshots, ClosureSnapshot(functions)
    for snapshot, digest in snapshots:
        if snapshot.matches(current):
            return digest
    discard_stale_conversions(functions)
    digest, tracers = _hash_if_traceable(compute_hash)
    if tracers or not digest:
        return uuid.uuid4().hex
    snapshots[:] = (ClosureSnapshot(functions), digest), *snapshots[: _MAX_CACHED_SNAPSHOTS - 1]
    return digest


def compute_fingerprint(problem: "Problem") -> UInt32[Array, ""]:
    """Hash the functions, constants and data of `problem`, but not the start of its variables.

    The hash of each `jax.Array` is cached, so data that stay on their devices are read only once.
    """
    program_hash = problem.program_hash
    if program_hash.origin is None:
        program_hash = get_program_hash(problem)
    constants = [space.constants for space in problem.spaces]
    tracers = [reference() for reference in program_hash.tracers]
    functions = problem.upper, problem.lower, problem.projection, problem.lower_prox
    leaves = jax.tree.leaves((functions, constants, tracers))
    arrays: list[tuple[Any, int | None]] = [(leaf, None) for leaf in leaves if eqx.is_array(leaf)]
    for data in (problem.upper_data, problem.lower_data):
        # The rows after these are padding for a mesh.
        row_count = data.count_sample_lists(data.agents or 1)
        per_agent = set(map(id, jax.tree.leaves(data.get_per_agent_arrays())))
        for leaf in filter(eqx.is_array, jax.tree.leaves(data)):
            arrays.append((leaf, row_count if id(leaf) in per_agent else None))
    return hash_arrays(arrays, program_hash.digest or program_hash.nonce)


def _hash_if_traceable(compute_hash: Callable[[], JaxprHash]) -> JaxprHash:
    try:
        # The caller's precision is already part of JAX's cache keys.
        with jax.default_matmul_precision(None), use_library_settings():
            return compute_hash()
    except Exception:
        # Compilation raises the same error, after the checks that give better messages.
        return JaxprHash("")


def _hash_problem_functions(problem: "Problem") -> JaxprHash:
    streams = [v for v in (problem.upper_data, problem.lower_data) if isinstance(v, Stream)]
    key = jax.ShapeDtypeStruct((2,), np.uint32)
    hashes = [hash_function(_draw_sample, stream.sample, stream.params, key) for stream in streams]
    examples = _get_examples(problem, combine_hashes(hashes).digest)
    spaces, roles = problem.spaces, problem.roles
    vectors = [space.zeros() for space in spaces]

    def call_losses(losses: Any, spaces: Any, vectors: Any, examples: Any) -> list[Any]:
        point = spaces[0].unpack(vectors[0]), spaces[1].unpack(vectors[1])
        results = []
        for loss, usage, example in zip(losses, problem.usage, examples, strict=True):
            sample, key = example if usage.is_random else (example, None)
            results.append(call(loss, roles, point, sample, key))
        return results

    losses = problem.get_hashed_losses()
    hashes.append(hash_function(call_losses, losses, spaces, vectors, examples, derivatives=True))
    if problem.projection is not None:
        hashes.append(hash_function(_project_vector, problem.projection, spaces[0], vectors[0]))
    if (term := problem.lower_term) is not None:
        hashes.append(hash_function(LowerTerm.decompose_rows, term, *vectors, derivatives=True))
    return combine_hashes(hashes)


def _draw_sample(sample: Any, params: PyTree, key_data: Array) -> PyTree:
    key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    return sample(key, jax.tree.map(lambda leaf: jax.lax.index_in_dim(leaf, 0, 0, False), params))


def _project_vector(projection: Any, space: Any, vector: Any) -> PyTree:
    return projection(space.unpack(vector, constants=False))


def _get_examples(problem: "Problem", sampler_digest: str) -> PyTree:
    """Return the shapes of one sample of each level, without reading or copying the data."""

    def create_examples(problem: "Problem") -> PyTree:
        if problem.upper_data.get_mesh() or problem.lower_data.get_mesh():
            problem = problem.shard_by_agent(problem.layout(None, problem.agents or 1))
        examples = [data.get_sample_shapes() for data in problem.sources]
        return jax.tree.map(lambda v: jax.lax.full(v.shape, 0, v.dtype), examples)

    signature = compute_signature((problem.upper_data, problem.lower_data))
    key = signature, problem.batched, problem.usage, sampler_digest, jax.enable_x64.value
    if (examples := _EXAMPLES.get(key)) is None:
        examples = evaluate_shapes(create_examples, problem)
        if len(_EXAMPLES) >= _MAX_CACHED_EXAMPLES:
            _EXAMPLES.clear()
        _EXAMPLES[key] = examples
    return examples
