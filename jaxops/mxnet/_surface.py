"""Which names jaxops has of MXNet's, and the errors for those that it lacks."""

import re
from collections.abc import Callable, Collection
from typing import Any, NoReturn

DENSE_ONLY = "Sparse storage is out of scope: use dense arrays."

_REMEDIES = {
    name: remedy
    for names, remedy in {
        "tostype cast_storage indices indptr CSRNDArray RowSparseNDArray": DENSE_ONLY,
        "rtc": "Run-time CUDA kernels are out of scope: write the kernel in NumPy.",
        "seed": "Pass key=jax.random.key(seed) to mx.nd.Custom.",
        "record pause attach_grad grad backward": "Differentiate with jax.grad, outside the class.",
        "sym symbol gluon mod module": "Build the model in JAX, around mx.nd.Custom.",
    }.items()
    for name in names.split()
}

# What to write for the names that NumPy has removed since MXNet's last release.
_REMOVED_FROM_NUMPY = {
    **{name: name for name in ("int", "float", "complex", "object", "str")},
    "alltrue": "np.all",
    "asscalar": "np.ndarray.item",
    "cumproduct": "np.cumprod",
    "product": "np.prod",
    "sometrue": "np.any",
}


def defined_in(namespace: dict[str, Any]) -> list[str]:
    """The public functions and classes that a module, or a package's modules, define."""
    return [
        name
        for name, value in namespace.items()
        if name[0] != "_" and getattr(value, "__module__", "").startswith(namespace["__name__"])
    ]


def missing_from(owner: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` that explains why a name is absent."""

    def missing(name: str) -> NoReturn:
        remedy = _REMEDIES.get(name, "Compute it in NumPy, from `.asnumpy()`.")
        raise AttributeError(
            f"`{owner}.{name}` is outside the part of MXNet that jaxops.mxnet supports. {remedy}"
        )

    return missing


def check_choice(function: str, parameter: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"nd.{function} does not support {parameter}={value!r}. "
            f"Choose from: {', '.join(choices)}."
        )


def explain_removed_name(error: AttributeError) -> None:
    """If a class used a name that NumPy has removed, add a note that says what to write."""
    match = re.match(r"module 'numpy' has no attribute '(\w+)'", str(error))
    if match and match[1] in _REMOVED_FROM_NUMPY:
        note = (
            f"The operator class uses `np.{match[1]}`, which NumPy has removed. "
            f"Write `{_REMOVED_FROM_NUMPY[match[1]]}` in its place: it means the same."
        )
        if note not in getattr(error, "__notes__", ()):  # One pass may run inside another.
            error.add_note(note)
