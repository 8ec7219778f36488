#include "common/calls.h"

namespace jax_attn {
namespace {

constexpr size_t kOperands = RecurrenceInputs::kCount + RecurrenceData::kCount;

SelfReferential read_problem(Buffers& buffers, const RecurrenceRule& rule) {
  SelfReferential p{};
  buffers.take(p.inputs);
  buffers.take(p.data);
  p.element = buffers.element();
  p.examples = buffers.examples();
  p.length = buffers.extent("length");
  p.heads = buffers.groups() * buffers.extent("heads");
  p.dim = buffers.extent("dim");
  p.output_dim = rule.output_dim;
  constexpr int64_t kWidest = 1 << 28;  // keeps a column index within 32 bits
  require(p.dim >= 1 && p.dim <= kWidest && p.output_dim >= 1 && p.output_dim <= kWidest,
          "the input and output widths must be from 1 to 2^28");
  require(buffers.extent("columns") == p.columns(),
          "weights must have output_dim + 2 * dim + 4 columns");
  buffers.define("output_dim", p.output_dim);
  buffers.define("residual_width", p.residual_width());
  return p;
}

}  // namespace

SelfReferentialForward read_self_referential_forward(const CallBuffers& source,
                                                     const RecurrenceRule& rule) {
  Buffers buffers(source, kOperands, RecurrenceResults::kCount);
  SelfReferentialForward call{read_problem(buffers, rule), {}};
  buffers.take(call.results);
  return call;
}

SelfReferentialBackward read_self_referential_backward(const CallBuffers& source,
                                                       const RecurrenceRule& rule) {
  Buffers buffers(source, kOperands + RecurrenceSaved::kCount + RecurrenceCotangents::kCount,
                  RecurrenceGradients::kCount);
  SelfReferentialBackward call{read_problem(buffers, rule), {}, {}, {}};
  buffers.take(call.saved);
  buffers.take(call.cotangents, "'s cotangent");
  buffers.take_gradients(call.gradients);
  const SelfReferential& p = call.problem;
  require(call.saved.residuals || p.examples == 0 || p.heads == 0 || p.length == 0,
          "the backward pass needs the residuals");
  return call;
}

}  // namespace jax_attn
