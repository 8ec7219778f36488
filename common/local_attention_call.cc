#include <cmath>
#include <initializer_list>

#include "common/calls.h"

namespace jax_attn {
namespace {

constexpr size_t kDifferentiable = 9, kOperands = kDifferentiable + 8;
constexpr size_t kResults = 3, kCotangents = 2;

// The query is [*batch, *tokens, heads, dim] and the frames [*batch, 3, 4] or else [*batch, 0], so
// their ranks give the number of token axes. Ranks that do not are refused later, with the shapes.
int count_token_axes(const ffi::RemainingArgs& operands) {
  const auto query = operands.get<ffi::AnyBuffer>(0);
  const auto frames = operands.get<ffi::AnyBuffer>(kDifferentiable);
  if (!query.has_value() || !frames.has_value()) return kAxes;
  const auto dims = frames->dimensions();
  const bool is_absent = dims.size() > 0 && dims.back() == 0;
  const int more = int(query->dimensions().size()) - int(dims.size()) - is_absent;
  return more >= 1 && more <= kAxes ? more : kAxes;
}

// A call may leave out the grid's first axes, which then have length 1.
struct GridBuffers : Buffers {
  GridBuffers(const CallBuffers& source, size_t operand_count, size_t result_count)
      : Buffers(source, operand_count, result_count, count_token_axes(source.operands) + 2),
        missing(kAxes - count_token_axes(source.operands)) {}

  // With all three axes, and then heads and their size.
  Shape peek_vectors(const char* name, size_t ahead = 0) const {
    Shape shape = peek(name, kAxes - missing + 2, ahead);
    shape.insert(shape.begin(), missing, 1);
    return shape;
  }

  Shape grid(const int64_t (&tokens)[kAxes], std::initializer_list<int64_t> rest = {}) const {
    Shape shape(tokens + missing, tokens + kAxes);
    shape.insert(shape.end(), rest);
    return shape;
  }

  const size_t missing;
};

void check(const AxisRule& rule) {
  require(rule.before >= 0 && rule.after >= 0, "a window's reach must not be negative");
  require(rule.stride == 1 || (rule.shifts && rule.stride > 1 && rule.stride / 2 <= rule.before &&
                               (rule.stride - 1) / 2 <= rule.after),
          "stride must be 1, or such that a window that shifts holds the queries that share it");
  require(rule.dilation >= 1, "dilation must be positive");
}

void check(const ScoreRule& score) {
  require(std::isfinite(score.scale), "scale must be finite");
  require(std::isfinite(score.softcap) && score.softcap >= 0, "softcap must be finite and >= 0");
  require(std::isfinite(score.dropout_gain), "dropout_gain must be finite");
}

// Every extent but those of optional arrays.
void read_extents(const GridBuffers& buffers, LocalAttention& p) {
  const Shape query = buffers.peek_vectors("query"), value = buffers.peek_vectors("value", 2);
  p.element = buffers.element();
  p.examples = buffers.examples();
  for (int a = 0; a < kAxes; ++a) {
    p.queries[a] = query[a];
    p.keys[a] = value[a];
    require(query[a] <= INT32_MAX && value[a] <= INT32_MAX, "a token axis must be below 2^31");
  }
  p.heads = query[kAxes];
  p.head_dim = query[kAxes + 1];
  p.kv_heads = value[kAxes];
  p.value_dim = value[kAxes + 1];
  require(p.heads > 0 && p.kv_heads > 0 && p.heads % p.kv_heads == 0,
          "heads must be a positive multiple of kv_heads");
  require(p.head_dim > 0 && p.value_dim > 0, "head_dim must be positive");
}

LocalAttention read_problem(GridBuffers& buffers, const AxisRules& rules, const ScoreRule& score) {
  LocalAttention p{};
  for (int a = 0; a < kAxes; ++a) check(p.rules[a] = rules[a]);
  check(p.score = score);
  read_extents(buffers, p);

  const ffi::DataType type = buffers.activation_type();
  const Shape query = buffers.grid(p.queries, {p.heads, p.head_dim});
  const Shape key = buffers.grid(p.keys, {p.kv_heads, p.head_dim});
  const Shape value = buffers.grid(p.keys, {p.kv_heads, p.value_dim});
  LocalInputs& in = p.inputs;
  in.query = buffers.take<void>("query", type, query);
  in.key = buffers.take<void>("key", type, key);
  in.value = buffers.take<void>("value", type, value);

  // With no queries, global_query is empty beside keys that are not.
  in.global_query = buffers.take_optional<void>("global_query", type, query);
  in.global_key = buffers.take_optional<void>("global_key", type, key);
  in.global_value = buffers.take_if<void>(in.global_key, "global_value", type, value);
  require(!in.global_query == !in.global_key || p.query_count() == 0,
          "global_query and global_key must come together");

  if (buffers.next_is_present()) p.additional = buffers.peek("additional_keys", 3)[0];
  in.additional_keys = buffers.take_if<void>(p.additional, "additional_keys", type,
                                             {p.additional, p.kv_heads, p.head_dim});
  in.additional_values = buffers.take_if<void>(p.additional, "additional_values", type,
                                               {p.additional, p.kv_heads, p.value_dim});

  if (buffers.next_is_present()) {
    const Shape bias = buffers.peek("bias", 1 + kAxes);
    for (int a = 0; a < kAxes; ++a) p.bias_shape[a] = bias[1 + a];
  }
  in.bias = buffers.take_optional<float>(
      "bias", ffi::F32, {p.heads, p.bias_shape[0], p.bias_shape[1], p.bias_shape[2]});

  static_assert(sizeof(AxisFrame) == 4 * sizeof(int32_t));
  p.frames = buffers.take_optional<AxisFrame>("frames", ffi::S32, {kAxes, 4});
  p.token_mask = buffers.take_optional<uint8_t>("token_mask", ffi::PRED, buffers.grid(p.keys));
  p.segment_ids = buffers.take_optional<int32_t>("segment_ids", ffi::S32, buffers.grid(p.keys));
  p.global_mask = buffers.take_optional<uint8_t>("global_mask", ffi::PRED, buffers.grid(p.keys));
  require(!p.global_mask ||
              (p.keys[0] == 1 && p.keys[1] == 1 && p.queries[0] == 1 && p.queries[1] == 1),
          "global tokens need a grid whose first two axes have length 1");
  p.additional_mask = buffers.take_optional<uint8_t>("additional_mask", ffi::PRED, {p.additional});
  p.dropout_seeds = buffers.take_optional<uint32_t>("dropout_seeds", ffi::U32, {p.heads, 2});
  p.dilation = buffers.take_optional<int32_t>("dilation", ffi::S32, {p.heads, kAxes});
  p.segment_bounds = buffers.take_optional<Range>("segment_bounds", ffi::S32, {p.keys[2], 2});
  return p;
}

template <class Activation, class Statistic>
void read_results(GridBuffers& buffers, const LocalAttention& p,
                  LocalResults<Activation, Statistic>& results) {
  const ffi::DataType type = buffers.activation_type();
  const Shape out = buffers.grid(p.queries, {p.heads, p.value_dim});
  results.out = buffers.take<void>("out", type, out);
  results.normalizers =
      buffers.take<Normalizer>("normalizers", ffi::F32, buffers.grid(p.queries, {p.heads, 2}));
  results.remainder =
      buffers.take_if<void>(type != ffi::F32 && buffers.next_is_present(), "remainder", type, out);
}

LocalCotangents read_cotangents(GridBuffers& buffers, const LocalAttention& p) {
  return {
      buffers.take<void>("out's cotangent", buffers.activation_type(),
                         buffers.grid(p.queries, {p.heads, p.value_dim})),
      buffers.take_optional<float>("lse's cotangent", ffi::F32, buffers.grid(p.queries, {p.heads})),
  };
}

LocalGradients read_gradients(GridBuffers& buffers, const LocalAttention& p) {
  const ffi::DataType type = buffers.activation_type();
  const Shape query = buffers.grid(p.queries, {p.heads, p.head_dim});
  const Shape key = buffers.grid(p.keys, {p.kv_heads, p.head_dim});
  const Shape value = buffers.grid(p.keys, {p.kv_heads, p.value_dim});
  const auto gradient_of = [&](const void* input, const char* name, const Shape& shape) {
    return buffers.take_if<void>(input, name, type, shape);
  };
  const LocalInputs& in = p.inputs;
  return {
      buffers.take<void>("query's gradient", type, query),
      buffers.take<void>("key's gradient", type, key),
      buffers.take<void>("value's gradient", type, value),
      gradient_of(in.global_query, "global_query's gradient", query),
      gradient_of(in.global_key, "global_key's gradient", key),
      gradient_of(in.global_value, "global_value's gradient", value),
      gradient_of(in.additional_keys, "additional_keys' gradient",
                  {p.additional, p.kv_heads, p.head_dim}),
      gradient_of(in.additional_values, "additional_values' gradient",
                  {p.additional, p.kv_heads, p.value_dim}),
      buffers.take_if<float>(in.bias, "bias's gradient", ffi::F32,
                             {p.heads, p.bias_shape[0], p.bias_shape[1], p.bias_shape[2]}),
  };
}

}  // namespace

LocalForward read_local_forward(const CallBuffers& source, const AxisRules& rules,
                                const ScoreRule& score) {
  GridBuffers buffers(source, kOperands, kResults);
  LocalForward call{};
  call.problem = read_problem(buffers, rules, score);
  read_results(buffers, call.problem, call.results);
  return call;
}

LocalBackward read_local_backward(const CallBuffers& source, const AxisRules& rules,
                                  const ScoreRule& score) {
  GridBuffers buffers(source, kOperands + kResults + kCotangents, kDifferentiable);
  LocalBackward call{};
  call.problem = read_problem(buffers, rules, score);
  read_results(buffers, call.problem, call.results);
  call.cotangents = read_cotangents(buffers, call.problem);
  call.gradients = read_gradients(buffers, call.problem);
  return call;
}

}  // namespace jax_attn
