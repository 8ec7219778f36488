#include <algorithm>

#include "common/calls.h"

namespace jax_attn {
namespace {

constexpr size_t kOperands = LocalInputs::kCount + LocalData::kCount;

void check(const AxisRule& rule) {
  require(rule.before >= 0 && rule.after >= 0, "a window's reach must not be negative");
  require(rule.stride == 1 || (rule.shifts && rule.stride > 1 && rule.stride / 2 <= rule.before &&
                               (rule.stride - 1) / 2 <= rule.after),
          "stride must be 1, or such that a window that shifts holds the queries that share it");
  require(rule.dilation >= 1, "dilation must be positive");
}

// What the declarations cannot say.
void check(const LocalAttention& p) {
  for (int a = 0; a < kAxes; ++a) {
    check(p.rules[a]);
    require(p.queries[a] <= INT32_MAX && p.keys[a] <= INT32_MAX, "a token axis must be below 2^31");
  }
  require(is_valid(p.score), "the rule for scores must be finite, and its limits not negative");
  require(p.heads > 0 && p.kv_heads > 0 && p.heads % p.kv_heads == 0,
          "heads must be a positive multiple of kv_heads");
  require(p.head_dim > 0 && p.value_dim > 0, "head_dim must be positive");

  const LocalInputs& in = p.inputs;
  // With no queries, global_query is empty beside keys that are not.
  require(!in.global_key == !in.global_value &&
              (!in.global_query == !in.global_key || p.query_count() == 0),
          "global_query, global_key and global_value must come together");
  require(!p.additional || (in.additional_keys && in.additional_values),
          "additional_keys and additional_values must come together, and with any mask of theirs");
  const LocalData& data = p.data;
  require(!(data.global_mask || data.segment_bounds || data.key_ranges || data.query_bounds ||
            data.dense_mask || in.dense_bias || data.query_homes || data.key_homes) ||
              (p.keys[0] == 1 && p.keys[1] == 1 && p.queries[0] == 1 && p.queries[1] == 1),
          "global tokens, bounds, ranges, homes and dense operands need a grid whose first two "
          "axes have length 1");
}

// Completes and checks a problem whose operands have been taken.
void read_sizes(const Buffers& buffers, const AxisRules& rules, LocalAttention& p) {
  std::copy(rules.begin(), rules.end(), p.rules);
  p.element = buffers.element();
  p.examples = buffers.examples();
  p.heads = buffers.groups() * buffers.extent("heads");
  p.kv_heads = buffers.groups() * buffers.extent("kv_heads");
  p.head_dim = buffers.extent("head_dim");
  p.value_dim = buffers.extent("value_dim");
  p.additional = buffers.extent("additional");
  buffers.read_grid("*queries", p.queries);
  buffers.read_grid("*keys", p.keys);
  buffers.read_grid("*bias_shape", p.bias_shape);
  check(p);
}

LocalAttention read_problem(Buffers& buffers, const AxisRules& rules, const ScoreRule& score) {
  LocalAttention p{};
  buffers.take(p.inputs);
  buffers.take(p.data);
  p.score = score;
  read_sizes(buffers, rules, p);
  p.dense_bias_layout = buffers.pair_layout("dense_bias");
  p.dense_mask_layout =
      buffers.pair_layout("dense_mask", Divisor(score.mask_queries), Divisor(score.mask_keys));
  return p;
}

void check_tiled(const LocalAttention& p, const void* remainder) {
  require(!p.inputs.cached_key && !p.inputs.cached_value, "only a step takes a cache");
  require(!remainder || p.element != Element::kFloat32, "float32 has no remainder");
}

JAX_ATTN_ARRAYS(ProductData, const, JAX_ATTN_PRODUCT_DATA);
JAX_ATTN_ARRAYS(QkInputs, const, JAX_ATTN_QK_INPUTS);
JAX_ATTN_ARRAYS(QkResults, , JAX_ATTN_QK_RESULTS);
JAX_ATTN_ARRAYS(AvInputs, const, JAX_ATTN_AV_INPUTS);
JAX_ATTN_ARRAYS(AvResults, , JAX_ATTN_AV_RESULTS);
JAX_ATTN_ARRAYS(AvtInputs, const, JAX_ATTN_AVT_INPUTS);
JAX_ATTN_ARRAYS(AvtResults, , JAX_ATTN_AVT_RESULTS);

// Fills `inputs` and `results`, and returns the product without them.
template <class Inputs, class Results>
Product read_product(const CallBuffers& source, const AxisRules& rules, const ProductRule& rule,
                     Inputs& inputs, Results& results) {
  Buffers buffers(source, Inputs::kCount + ProductData::kCount, Results::kCount);
  ProductData data;
  buffers.take(inputs);
  buffers.take(data);
  buffers.take(results);
  buffers.define("value_dim", buffers.extent("head_dim"));

  Product call{};
  LocalAttention& p = call.problem;
  p.data.anchors = data.anchors;
  p.data.token_mask = data.token_mask;
  p.data.segment_ids = data.segment_ids;
  p.data.dilations = data.dilations;
  p.score.scale = rule.scale;
  p.score.dropout_gain = 1;
  read_sizes(buffers, rules, p);
  call.fill = rule.fill;
  call.slots = 1;
  for (int a = 0; a < kAxes; ++a) {
    call.slots *= window_span(rules[a]);
    require(call.slots < 1 << 30, "a window must have fewer than 2^30 slots");
    call.spans[a] = static_cast<int32_t>(window_span(rules[a]));
  }
  require(call.slots == buffers.extent("slots"), "there must be a slot for each place in a window");
  return call;
}

}  // namespace

LocalForward read_local_forward(const CallBuffers& source, const AxisRules& rules,
                                const ScoreRule& score) {
  Buffers buffers(source, kOperands, LocalResults::kCount);
  LocalForward call{read_problem(buffers, rules, score), {}};
  buffers.take(call.results);
  check_tiled(call.problem, call.results.remainder);
  return call;
}

LocalStep read_local_step(const CallBuffers& source, const AxisRules& rules, const ScoreRule& score,
                          const StepRule& rule) {
  Buffers buffers(source, kOperands, LocalResults::kCount);
  LocalStep call{read_problem(buffers, rules, score),
                 {},
                 buffers.extent("slots"),
                 rule.prefix,
                 buffers.cached_element(),
                 Window(rules[kLastAxis])};
  buffers.take(call.results);
  const LocalAttention& p = call.problem;
  const LocalData& data = p.data;
  require(p.keys[0] == 1 && p.keys[1] == 1 && p.queries[0] == 1 && p.queries[1] == 1 &&
              p.queries[2] <= kMostStepQueries && !p.rules[2].shifts &&
              p.bias_count() == p.bias_shape[2],
          "a step takes a few queries, in windows of a sequence that do not shift");
  require(has_only(kStepFeatures, p) && !call.results.remainder,
          "a step takes only the features that it lists, and gives no remainder");
  require(call.slots <= INT32_MAX && p.additional <= INT32_MAX, "a token axis must be below 2^31");
  if (call.slots == 0) {
    require(rule.prefix == 0, "a prefix needs a cache");
    return call;
  }
  require(
      p.inputs.cached_key && p.inputs.cached_value && rule.prefix >= 0 && rule.prefix < call.slots,
      "a cache needs keys and values, and more slots than its prefix");
  require(!data.token_mask && !data.segment_ids && !data.dense_mask && !p.inputs.dense_bias,
          "a step with a cache takes no masks, ids or dense bias");
  return call;
}

LocalBackward read_local_backward(const CallBuffers& source, const AxisRules& rules,
                                  const ScoreRule& score) {
  Buffers buffers(source, kOperands + LocalSaved::kCount + LocalCotangents::kCount,
                  LocalGradients::kCount);
  LocalBackward call{read_problem(buffers, rules, score), {}, {}, {}, {}};
  buffers.take(call.saved);
  buffers.take(call.cotangents, "'s cotangent");
  buffers.take_gradients(call.gradients);
  call.dense_gradient_layout = buffers.pair_layout(std::string("dense_bias") + Buffers::kGradient);
  check_tiled(call.problem, call.saved.remainder);
  return call;
}

LocalTangent read_local_tangent(const CallBuffers& source, const AxisRules& rules,
                                const ScoreRule& score) {
  Buffers buffers(source, kOperands + LocalSaved::kCount + LocalInputs::kCount,
                  LocalChanges::kCount);
  LocalTangent call{read_problem(buffers, rules, score), {}, {}, {}};
  buffers.take(call.saved);
  buffers.take_tangents(call.tangents);
  buffers.take(call.changes, "'s tangent");
  const LocalAttention& p = call.problem;
  require(call.changes.lse || p.examples * p.query_count() == 0,
          "a tangent call gives the log-sum-exp's tangent too");
  check_tiled(p, call.saved.remainder);
  return call;
}

Product read_qk(const CallBuffers& source, const AxisRules& rules, const ProductRule& rule) {
  QkInputs inputs;
  QkResults results;
  Product call = read_product(source, rules, rule, inputs, results);
  call.problem.inputs.query = inputs.query;
  call.problem.inputs.key = inputs.key;
  call.result = results.scores;
  return call;
}

Product read_av(const CallBuffers& source, const AxisRules& rules, const ProductRule& rule) {
  AvInputs inputs;
  AvResults results;
  Product call = read_product(source, rules, rule, inputs, results);
  call.problem.inputs.key = inputs.value;
  call.weights = inputs.weights;
  call.result = results.out;
  return call;
}

Product read_avt(const CallBuffers& source, const AxisRules& rules, const ProductRule& rule) {
  AvtInputs inputs;
  AvtResults results;
  Product call = read_product(source, rules, rule, inputs, results);
  call.problem.inputs.query = inputs.query;
  call.weights = inputs.weights;
  call.result = results.out;
  return call;
}

}  // namespace jax_attn
