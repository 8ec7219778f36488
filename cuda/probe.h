#pragma once

namespace jax_attn::cuda {

// A kernel that is never launched, in a file of its own so that it loads at once. All are built for
// the same architectures, so where this one loads the others do.
const void* probe_kernel();

}  // namespace jax_attn::cuda
