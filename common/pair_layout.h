// Where a dense mask or bias holds each pair of a sequence's queries and keys.
#pragma once

#include "common/base.h"
#include "common/divisor.h"

namespace jax_attn {

// The array is a stack of [queries, keys] matrices, which examples and heads may share. An axis of
// tokens that it broadcasts has a stride of 0. An entry of a mask may stand for a block of pairs.
struct PairLayout {
  // So many consecutive examples share a matrix, and the matrices repeat after so many.
  int64_t example_run, examples;
  int64_t head_run, heads;
  int64_t query_stride, key_stride, matrix_size;
  // So many consecutive queries share a row, and so many keys a column.
  Divisor query_block, key_block;

  JAX_ATTN_INLINE int64_t size() const { return examples * heads * matrix_size; }

  // A GPU divides in 32 bits.
  template <class Int>
  JAX_ATTN_INLINE Int matrix(Int example, Int head) const {
    return example / Int(example_run) % Int(examples) * Int(heads) + head / Int(head_run);
  }

  template <class Int>
  JAX_ATTN_INLINE int64_t start(Int example, Int head) const {
    return matrix(example, head) * matrix_size;
  }

  // Which of those that share a matrix this one is.
  template <class Int>
  JAX_ATTN_INLINE Int sharer(Int example, Int head) const {
    const Int repeat = example / Int(example_run * examples);
    return (repeat * Int(example_run) + example % Int(example_run)) * Int(head_run) +
           head % Int(head_run);
  }
};

}  // namespace jax_attn
