"""Every use of JAX that its documentation does not promise."""

from typing import Any


def device_count(ctx: Any) -> int | None:
    """How many devices share the program being lowered, or `None` inside `shard_map`."""
    return getattr(ctx.module_context.axis_context, "num_devices", None)
