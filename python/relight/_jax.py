"""JAX, which closes its streams for good once it has seen a fault."""

import sys

DEAD = (
    "the GPU works again, but JAX has seen the fault and will run nothing more in this process; "
    "save what is on the host, and start the program again"
)


def is_dead() -> bool:
    """Whether JAX has used a GPU, and now fails to. It is never imported or started here."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge is None or not bridge.backends_are_initialized():
        return False
    jax = sys.modules["jax"]
    try:
        for device in jax.local_devices():
            if device.platform == "gpu":
                with jax.ensure_compile_time_eval():
                    int(jax.device_put(1, device) + 1)
    except (RuntimeError, ValueError):
        return True
    return False
