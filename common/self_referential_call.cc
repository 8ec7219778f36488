#include "common/calls.h"

namespace jax_attn {
namespace {

constexpr size_t kRank = 3, kOperands = 5;

Shape x_shape(const SelfReferential& p) { return {p.length, p.heads, p.dim}; }
Shape y_shape(const SelfReferential& p) { return {p.length, p.heads, p.output_dim}; }
Shape matrix_shape(const SelfReferential& p) { return {p.heads, p.dim, p.columns()}; }
Shape trace_shape(const SelfReferential& p) { return {p.heads, p.length, p.trace_width()}; }

SelfReferential read_problem(Buffers& buffers, const RecurrenceRule& rule) {
  const Shape x = buffers.peek("x", kRank);
  SelfReferential p{};
  p.element = buffers.element();
  p.examples = buffers.examples();
  p.length = x[0];
  p.heads = x[1];
  p.dim = x[2];
  p.output_dim = rule.output_dim;
  constexpr int64_t kWidest = 1 << 28;  // keeps a column index within 32 bits
  require(p.dim >= 1 && p.dim <= kWidest && p.output_dim >= 1 && p.output_dim <= kWidest,
          "the input and output widths must be from 1 to 2^28");
  p.x = buffers.take<void>("x", buffers.activation_type(), x);
  p.weights = buffers.take<float>("weights", ffi::F32, matrix_shape(p));
  p.state = buffers.take_optional<float>("state", ffi::F32, matrix_shape(p));
  p.token_mask = buffers.take_optional<uint8_t>("token_mask", ffi::PRED, {p.length});
  p.reset = buffers.take_optional<uint8_t>("reset", ffi::PRED, {p.length});
  return p;
}

}  // namespace

SelfReferentialForward read_self_referential_forward(const CallBuffers& source,
                                                     const RecurrenceRule& rule) {
  Buffers buffers(source, kOperands, 3, kRank);
  const SelfReferential p = read_problem(buffers, rule);
  return {
      p,
      buffers.take<void>("y", buffers.activation_type(), y_shape(p)),
      buffers.take<float>("the final state", ffi::F32, matrix_shape(p)),
      buffers.take_if<float>(rule.traced, "the trace", ffi::F32, trace_shape(p)),
  };
}

SelfReferentialBackward read_self_referential_backward(const CallBuffers& source,
                                                       const RecurrenceRule& rule) {
  require(rule.traced, "the backward pass needs a trace");
  Buffers buffers(source, kOperands + 4, 3, kRank);
  const SelfReferential p = read_problem(buffers, rule);
  return {
      p,
      buffers.take<float>("the final state", ffi::F32, matrix_shape(p)),
      buffers.take<float>("the trace", ffi::F32, trace_shape(p)),
      buffers.take<void>("y's cotangent", buffers.activation_type(), y_shape(p)),
      buffers.take_optional<float>("the final state's cotangent", ffi::F32, matrix_shape(p)),
      buffers.take<void>("x's gradient", buffers.activation_type(), x_shape(p)),
      buffers.take<float>("weights' gradient", ffi::F32, matrix_shape(p)),
      buffers.take_if<float>(p.state, "state's gradient", ffi::F32, matrix_shape(p)),
  };
}

}  // namespace jax_attn
