"""What `jax.export` needs to save programs that hold the kernels, and to run them elsewhere."""

from jax.export import DisabledSafetyCheck

from jax_attn._backends import extension
from jax_attn._backends.custom_call import HANDLERS

# A process that only loads an exported program never lowers a call, which is the other way in.
extension.load_cpu()
extension.load_cuda()


def export_checks() -> list[DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts the fused kernels.

    JAX vouches only for its own custom calls. The exported program runs wherever the same version
    of `jax_attn` has been imported.
    """
    targets = (handler.target(backend) for backend in ("cpu", "cuda") for handler in HANDLERS)
    return list(map(DisabledSafetyCheck.custom_call, targets))
