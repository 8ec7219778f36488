// The extension module jax_attn._cuda. It imports where there is no GPU or driver.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <future>

#include "common/descriptor_bindings.h"
#include "cuda/device.h"
#include "cuda/handlers.h"
#include "cuda/local/workspace.h"

namespace py = pybind11;

namespace jax_attn::cuda {
namespace {

// On a thread of its own, so that the caller's current device stays as it is.
int code_architecture_on(int device) {
  const auto ask = [device] {
    check(cudaSetDevice(device), "starting the CUDA runtime that jax_attn was built with");
    return code_architecture();
  };
  return std::async(std::launch::async, ask).get();
}

using Grid = std::array<int64_t, kAxes>;

int64_t local_workspace_words(const std::array<AxisRule, kAxes>& rules, Grid queries, Grid keys,
                              Grid bias_shape, int64_t heads, int64_t kv_heads, int64_t head_dim,
                              int64_t value_dim, int64_t additional, bool has_globals,
                              bool is_backward) {
  LocalAttention p{};
  for (int a = 0; a < kAxes; ++a) {
    p.rules[a] = rules[a];
    p.queries[a] = queries[a];
    p.keys[a] = keys[a];
    p.bias_shape[a] = bias_shape[a];
  }
  p.heads = heads;
  p.kv_heads = kv_heads;
  p.head_dim = head_dim;
  p.value_dim = value_dim;
  p.additional = additional;
  return WorkspacePlan(p, has_globals, is_backward).words_per_example();
}

}  // namespace
}  // namespace jax_attn::cuda

PYBIND11_MODULE(_cuda, module) {
  using namespace jax_attn;
  using namespace py::literals;
  bind_descriptors(module);

  py::dict targets;
#define JAX_ATTN_EXPORT(handler) targets[#handler] = py::capsule(reinterpret_cast<void*>(handler))
  JAX_ATTN_EXPORT(jax_attn_cuda_local_forward);
  JAX_ATTN_EXPORT(jax_attn_cuda_local_backward);
#undef JAX_ATTN_EXPORT
  module.attr("targets") = targets;
  module.attr("jaxlib_version") = JAX_ATTN_JAXLIB_VERSION;
  module.attr("architectures") = JAX_ATTN_CUDA_ARCHS;
  module.attr("max_dim") = cuda::kMaxDim;
  module.attr("dim_step") = cuda::kDimStep;
  module.attr("max_tokens") = cuda::kMaxTokens;

  module.def("code_architecture", cuda::code_architecture_on, "device"_a);
  module.def("local_workspace_words", cuda::local_workspace_words, py::kw_only(), "rules"_a,
             "queries"_a, "keys"_a, "bias_shape"_a, "heads"_a, "kv_heads"_a, "head_dim"_a,
             "value_dim"_a, "additional"_a, "has_globals"_a, "is_backward"_a);
}
