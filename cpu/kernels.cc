// Compiled once per instruction set, into the namespace that JAX_ATTN_ISA names.
#include "cpu/kernels.h"

#include "cpu/local/backward.h"
#include "cpu/local/bundles/passes.h"
#include "cpu/local/forward.h"
#include "cpu/local/halves.h"
#include "cpu/local/quads/backward.h"
#include "cpu/local/quads/forward.h"
#include "cpu/local/quads/halves.h"
#include "cpu/local/quads/tangent.h"
#include "cpu/local/step.h"
#include "cpu/local/tangent.h"
#include "cpu/self_referential/backward.h"
#include "cpu/self_referential/forward.h"

namespace jax_attn::cpu::JAX_ATTN_ISA {

namespace {

template <bool kPrefersTwins>
void local_forward(const LocalForward& call, const Workers& workers) {
  if (suits_bundles(call.problem)) return for_each_bundle<BundleForwardWorker>(call, workers);
  if (suits_quads(call.problem)) return quad_forward(call, workers);
  const bool trains = call.results.remainder;  // in 16 bits
  tiled_forward(call, workers, Formats(call.problem, kPrefersTwins, trains));
}

template <bool kPrefersTwins>
void local_backward(const LocalBackward& call, const Workers& workers) {
  if (suits_bundles(call.problem)) return for_each_bundle<BundleBackwardWorker>(call, workers);
  if (suits_quads(call.problem)) return quad_backward(call, workers);
  tiled_backward(call, workers, Formats(call.problem, kPrefersTwins, true));
}

template <bool kPrefersTwins>
void local_tangent(const LocalTangent& call, const Workers& workers) {
  if (suits_bundles(call.problem)) return for_each_bundle<BundleTangentWorker>(call, workers);
  if (suits_quads(call.problem)) return quad_tangent(call, workers);
  tiled_tangent(call, workers, Formats(call.problem, kPrefersTwins, true));
}

template <bool kPrefersTwins>
void qk(const Product& call, const Workers& workers) {
  if (suits_quads(call)) return quad_qk(call, workers);
  tiled_qk(call, workers, Formats(call.problem, kPrefersTwins, false));
}

template <bool kPrefersTwins>
void av(const Product& given, const Workers& workers) {
  // Panels and rings pack keys to be dotted, and values to be summed.
  Product call = given;
  std::swap(call.problem.inputs.key, call.problem.inputs.value);
  if (suits_quads(call)) return quad_av(call, workers);
  tiled_av(call, workers, Formats(call.problem, kPrefersTwins, false));
}

template <bool kPrefersTwins>
void avt(const Product& call, const Workers& workers) {
  // It is summed as the values' gradient is.
  LocalGradients sums{};
  sums.value = call.result;
  if (suits_quads(call)) return quad_avt(call, sums, workers);
  tiled_avt(call, sums, workers, Formats(call.problem, kPrefersTwins, false));
}

template <bool kPrefersTwins>
constexpr Kernels kernels(const char* name) {
  return {name,
          local_forward<kPrefersTwins>,
          local_backward<kPrefersTwins>,
          local_tangent<kPrefersTwins>,
          local_step,
          qk<kPrefersTwins>,
          av<kPrefersTwins>,
          avt<kPrefersTwins>,
          self_referential_forward,
          self_referential_backward};
}

}  // namespace

// Constant-initialised: loading the module runs no code of this instruction set.
extern const Kernels kKernels = kernels<false>(JAX_ATTN_ISA_NAME);
extern const Kernels kKernelsWithTwins = kernels<true>(JAX_ATTN_ISA_NAME "_bf16");

}  // namespace jax_attn::cpu::JAX_ATTN_ISA
