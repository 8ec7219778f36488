// The static parameters of each call.
//
// A descriptor is one list of fields, from which its struct, its FFI decoder
// (descriptor_decoding.h) and its Python class (bindings.h) are generated. Whatever
// varies by example, head or shard is an operand instead, and extents come from the buffers.
#pragma once

#include <cstdint>

// Which keys a query sees along one axis, counted within its dilation group.
#define JAX_ATTN_FIELDS_AxisRule(FIELD)                                         \
  FIELD(int32_t, before)      /* keys before the query, away from the edges */  \
  FIELD(int32_t, after)       /* keys after it */                               \
  FIELD(int32_t, stride)      /* queries that share a window; needs `shifts` */ \
  FIELD(int32_t, dilation)    /* the largest, if heads have their own */        \
  FIELD(int32_t, bias_center) /* the query's own index in the bias table */     \
  FIELD(bool, shifts)         /* an edge moves the window instead of cutting */ \
  FIELD(bool, causal)

// How a dot product becomes a weight.
#define JAX_ATTN_FIELDS_ScoreRule(FIELD)                                     \
  FIELD(float, scale)                                                        \
  FIELD(float, softcap)              /* 0 for none */                        \
  FIELD(uint32_t, dropout_threshold) /* random words below it are dropped */ \
  FIELD(float, dropout_gain)         /* multiplies the weights that stay */  \
  FIELD(int32_t, mask_queries)       /* that share an entry of the mask, */  \
  FIELD(int32_t, mask_keys)          /* or both 0 if each pair has its own */

// What a product does to its sums. See products.h.
#define JAX_ATTN_FIELDS_ProductRule(FIELD) \
  FIELD(float, scale)                      \
  FIELD(float, fill) /* the score of a slot whose query sees no key there */

// How a GPU chooses its kernels.
#define JAX_ATTN_FIELDS_LaunchRule(FIELD)             \
  FIELD(bool, exact_float32) /* TF32 is not enough */ \
  FIELD(bool, trains)        /* a backward pass runs, or follows */

// A step with a cache takes the positions before `prefix` as global.
#define JAX_ATTN_FIELDS_StepRule(FIELD) FIELD(int32_t, prefix)

// The width of the recurrence's `y` columns.
#define JAX_ATTN_FIELDS_RecurrenceRule(FIELD) FIELD(int64_t, output_dim)

// How every buffer's shape differs from its declaration.
//
// XLA can split a custom call between devices only along leading axes. So a call on several devices
// shows each buffer as [*batch, groups, ...], with its heads divided into the groups, and in a
// layout that keeps them in their place in memory. One without heads holds a copy for each group.
#define JAX_ATTN_FIELDS_BufferRule(FIELD)                                               \
  FIELD(int32_t, grid_axes) /* a grid's earlier axes have length 1, and are left out */ \
  FIELD(bool, has_groups)

#define JAX_ATTN_DESCRIPTORS(DESCRIPTOR) \
  DESCRIPTOR(AxisRule)                   \
  DESCRIPTOR(ScoreRule)                  \
  DESCRIPTOR(ProductRule)                \
  DESCRIPTOR(LaunchRule)                 \
  DESCRIPTOR(StepRule)                   \
  DESCRIPTOR(RecurrenceRule)             \
  DESCRIPTOR(BufferRule)

namespace jax_attn {

#define JAX_ATTN_DECLARE_FIELD(type, name) type name;
#define JAX_ATTN_DECLARE(Name)                     \
  struct Name {                                    \
    JAX_ATTN_FIELDS_##Name(JAX_ATTN_DECLARE_FIELD) \
  };
JAX_ATTN_DESCRIPTORS(JAX_ATTN_DECLARE)
#undef JAX_ATTN_DECLARE
#undef JAX_ATTN_DECLARE_FIELD

}  // namespace jax_attn
