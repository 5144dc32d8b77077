"""MXNet's device names. Operator classes pass them around; every NDArray lives on the host."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Context:
    """The name of a device. Neither passing it nor entering it moves any data."""

    device_type: str
    device_id: int = 0

    def __repr__(self) -> str:
        return f"{self.device_type}({self.device_id})"

    def __enter__(self) -> "Context":
        return self

    def __exit__(self, *_: object) -> None:
        return None


HOST = Context("cpu")


def cpu(device_id: int = 0) -> Context:
    """The name of a CPU."""
    return Context("cpu", device_id)


def gpu(device_id: int = 0) -> Context:
    """The name of a GPU. An array made for it is on the host all the same."""
    return Context("gpu", device_id)


def current_context() -> Context:
    """Always `cpu(0)`."""
    return HOST
