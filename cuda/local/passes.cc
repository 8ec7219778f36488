// Divides the pairs that attend among passes and column sets, each pair to exactly one.
//
// A pass over the grid gives zeros for global tokens, which the pass over their list then replaces.
#include "cuda/local/passes.h"

#include "common/require.h"
#include "cuda/local/launcher.h"
#include "cuda/local/limits.h"

namespace jax_attn::cuda {
namespace {

using MaybeSet = std::optional<TokenSet>;

// "Ordinary" tokens are those that are not global.
struct Sets {
  TokenSet queries, keys;  // ordinary, in windows
  TokenSet all_queries;    // ordinary
  MaybeSet global_queries, global_keys;
  MaybeSet keys_for_globals;  // all of them, as global queries see them
  MaybeSet additional;

  // `in` holds the problem's inputs, or their tangents.
  Sets(const LocalAttention& p, const LocalInputs& in, const void* d_out) {
    const auto on_grid = [&](SetKind kind, bool are_queries, bool skips_global,
                             const int64_t (&n)[kAxes], const void* first, const void* second) {
      const auto narrow = [](int64_t size) { return static_cast<int32_t>(size); };
      const auto source = [&](const void* array, int64_t dim) {
        const int64_t bytes = dim * element_bytes(p.element);
        return Source{static_cast<const char*>(array),
                      static_cast<uint32_t>((are_queries ? p.heads : p.kv_heads) * bytes),
                      narrow(bytes / kChunkBytes)};
      };
      const auto room = [&](int a) { return narrow(are_queries ? room_for_queries(p, a) : n[a]); };
      return TokenSet{kind,
                      are_queries,
                      skips_global,
                      {narrow(n[0]), narrow(n[1]), narrow(n[2])},
                      narrow(n[0] * n[1] * n[2]),
                      {room(0), room(1), room(2)},
                      {source(first, p.head_dim), source(second, p.value_dim)},
                      {}};
    };
    const bool has_globals = p.data.global_mask, projected = p.inputs.global_key;
    queries = on_grid(SetKind::kWindow, true, has_globals, p.queries, in.query, d_out);
    all_queries = on_grid(SetKind::kGrid, true, has_globals, p.queries, in.query, d_out);
    keys = on_grid(SetKind::kWindow, false, has_globals, p.keys, in.key, in.value);
    if (p.additional) {
      additional = on_grid(SetKind::kAdditional, false, false, {1, 1, p.additional},
                           in.additional_keys, in.additional_values);
    }
    if (!has_globals) return;
    global_queries = on_grid(SetKind::kGlobal, true, false, p.queries,
                             projected ? in.global_query : in.query, d_out);
    global_keys = on_grid(SetKind::kGlobal, false, false, p.keys, in.key, in.value);
    keys_for_globals =
        on_grid(SetKind::kGrid, false, false, p.keys, projected ? in.global_key : in.key,
                projected ? in.global_value : in.value);
  }
};

}  // namespace

void local_forward(const LocalForward& call, const LaunchRule& rule, const Preference& preference,
                   const Workspace& workspace, const Device& device) {
  const LocalAttention& p = call.problem;
  if (p.examples == 0) return;
  const auto [out, normalizers, remainder] = call.results;
  check_limits(p, {out, remainder});
  const Launcher launcher(p, rule, preference, workspace, device, false);
  const Sets s(p, p.inputs, nullptr);

  const RowResults results = {{nullptr, out}, normalizers, remainder, Divisor(p.heads)};
  launcher.run(Role::kForward, s.queries, {s.keys, s.global_keys, s.additional}, results);
  launcher.run(Role::kForward, s.global_queries, {s.keys_for_globals, s.additional}, results);
}

void local_backward(const LocalBackward& call, const LaunchRule& rule, const Preference& preference,
                    const Workspace& workspace, const Device& device) {
  const LocalAttention& p = call.problem;
  const LocalGradients& d = call.gradients;
  const PairLayout& dense = call.dense_gradient_layout;
  if (d.dense_bias) device.clear(d.dense_bias, dense.size() * sizeof(float));
  if (p.examples == 0) return;
  check_limits(
      p, {call.saved.out, call.saved.remainder, call.cotangents.out, d.query, d.key, d.value,
          d.global_query, d.global_key, d.global_value, d.additional_keys, d.additional_values});
  const Launcher launcher(p, rule, preference, workspace, device, true);
  const Sets s(p, p.inputs, call.cotangents.out);
  launcher.gather_statistics(call);
  if (d.sinks) launcher.sum_sink_gradients(d.sinks);

  // The passes whose rows it does not broadcast sum it.
  const bool is_by_key = d.dense_bias && dense.query_stride == 0 && p.query_count() > 1;
  require(!is_by_key || (dense.examples * dense.heads == p.examples * p.heads &&
                         dense.matrix_size == p.key_count()),
          "a dense gradient that broadcasts over queries must broadcast over nothing else");
  require(!p.data.query_bounds || p.data.key_ranges, "query_bounds needs key_ranges");
  const DenseGradient by_query = {is_by_key ? nullptr : d.dense_bias, dense};
  const DenseGradient by_key = {is_by_key ? d.dense_bias : nullptr, dense};

  const auto for_queries = [&](const MaybeSet& rows, std::initializer_list<MaybeSet> column_sets,
                               void* d_query, float* d_bias) {
    const RowResults results = {{d_query, nullptr}, nullptr, nullptr, Divisor(p.heads)};
    launcher.run(Role::kQueryGradient, rows, column_sets, results, d_bias, by_query);
  };
  const auto for_keys = [&](const MaybeSet& rows, std::initializer_list<MaybeSet> column_sets,
                            void* d_key, void* d_value) {
    const RowResults results = {{d_key, d_value}, nullptr, nullptr, Divisor(p.kv_heads)};
    launcher.run(Role::kKeyGradient, rows, column_sets, results, nullptr, by_key);
  };

  const bool projected = p.inputs.global_key;
  if (projected) {
    device.clear(d.global_query,
                 p.examples * p.query_count() * p.heads * p.head_dim * element_bytes(p.element));
  }
  for_queries(s.queries, {s.keys, s.global_keys, s.additional}, d.query, d.bias);
  for_queries(s.global_queries, {s.keys_for_globals, s.additional},
              projected ? d.global_query : d.query, nullptr);

  const MaybeSet unprojected = projected ? std::nullopt : s.global_queries;
  for_keys(s.keys, {s.queries, unprojected}, d.key, d.value);
  for_keys(s.global_keys, {s.all_queries, unprojected}, d.key, d.value);
  for_keys(s.additional, {s.all_queries, s.global_queries}, d.additional_keys, d.additional_values);
  if (projected) for_keys(s.keys_for_globals, {s.global_queries}, d.global_key, d.global_value);
}

// The forward pass's passes, with its workspace.
void local_tangent(const LocalTangent& call, const LaunchRule& rule, const Preference& preference,
                   const Workspace& workspace, const Device& device) {
  const LocalAttention& p = call.problem;
  if (p.examples == 0) return;
  const LocalInputs& in = call.tangents;
  check_limits(p, {call.saved.out, call.saved.remainder, call.changes.out, in.query, in.key,
                   in.value, in.global_query, in.global_key, in.global_value, in.additional_keys,
                   in.additional_values});
  const Preference tiled = {Family::kMmaSync, preference.variant, preference.shape};
  const Launcher launcher(p, rule, tiled, workspace, device, false);
  const Sets s(p, p.inputs, nullptr), t(p, in, nullptr);

  const auto tangents = [&](const TokenSet& rows, std::initializer_list<MaybeSet> column_sets) {
    Tangents all = {rows.arrays[0].base,
                    {},
                    in.bias,
                    in.dense_bias,
                    in.sinks,
                    call.saved.out,
                    call.saved.remainder,
                    call.changes.lse};
    int l = 0;
    for (const MaybeSet& set : column_sets) {
      if (!set) continue;
      for (int i = 0; i < 2; ++i) all.column_sets[l][i] = set->arrays[i].base;
      ++l;
    }
    return all;
  };
  const RowResults results = {{nullptr, call.changes.out}, nullptr, nullptr, Divisor(p.heads)};
  launcher.run(Role::kTangent, s.queries, {s.keys, s.global_keys, s.additional}, results, nullptr,
               {}, tangents(t.queries, {t.keys, t.global_keys, t.additional}));
  if (!s.global_queries) return;
  launcher.run(Role::kTangent, s.global_queries, {s.keys_for_globals, s.additional}, results,
               nullptr, {}, tangents(*t.global_queries, {t.keys_for_globals, t.additional}));
}

void local_half(Role role, const Product& call, const LaunchRule& rule,
                const Preference& preference, const Workspace& workspace, const Device& device) {
  const LocalAttention& p = call.problem;
  if (p.examples == 0) return;
  const bool is_qk = role == Role::kQk, is_avt = role == Role::kAvt;
  void* sums = is_qk ? nullptr : call.result;
  check_limits(p, {sums});
  const Launcher launcher(p, rule, preference, workspace, device, is_avt);
  const Sets s(p, p.inputs, nullptr);

  const Slots slots = {call.weights,
                       is_qk ? static_cast<float*>(call.result) : nullptr,
                       static_cast<uint32_t>(call.slots),
                       {Divisor(call.spans[1] * call.spans[2]), Divisor(call.spans[2]), Divisor()},
                       call.fill};
  const RowResults results = {
      {sums, nullptr}, nullptr, nullptr, Divisor(is_avt ? p.kv_heads : p.heads)};
  launcher.run(role, is_avt ? s.keys : s.queries, {is_avt ? s.queries : s.keys}, results, nullptr,
               {}, {}, slots);
}

}  // namespace jax_attn::cuda
