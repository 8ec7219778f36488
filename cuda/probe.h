#pragma once

namespace jax_attn::cuda {

// A kernel that does nothing, in a file of its own so that it loads at once. All are built for the
// same architectures, so where this one loads the others do.
extern void (*const probe_kernel)(int);

}  // namespace jax_attn::cuda
