// The extension module jax_attn._cuda. It imports where there is no GPU or driver.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <future>
#include <optional>

#include "common/bindings.h"
#include "cuda/device.h"
#include "cuda/handlers.h"
#include "cuda/local/launcher.h"
#include "cuda/local/step/launch.h"
#include "cuda/local/wgmma/proof.h"
#include "cuda/report.h"
#include "cuda/self_referential/launch.h"
#include "cuda/self_referential/plan.h"

namespace py = pybind11;

namespace jax_attn::cuda {
namespace {

// Gives `function` a device as its first argument. It runs on a thread of its own, so that the
// caller's current device stays as it is.
template <class Result, class... Arguments>
auto on_device(Result (*function)(Arguments...)) {
  return [=](int device, Arguments... arguments) {
    const py::gil_scoped_release unlocked;
    const auto run = [=] {
      use_device(device);
      return function(arguments...);
    };
    return std::async(std::launch::async, run).get();
  };
}

void load_report_kernel() { load_kernel(report_kernel); }

using Grid = std::array<int64_t, kAxes>;

int64_t local_workspace_words(const std::array<AxisRule, kAxes>& rules, Grid queries, Grid keys,
                              Grid bias_shape, int64_t heads, int64_t kv_heads, int64_t head_dim,
                              int64_t value_dim, int64_t additional, bool has_globals,
                              bool is_backward, std::optional<int64_t> examples) {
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
  return WorkspacePlan(p, has_globals, is_backward).words_per_example(examples);
}

int64_t recurrence_workspace_words(int64_t heads, int64_t dim, int64_t output_dim,
                                   bool is_backward) {
  SelfReferential p{};
  p.dim = dim;
  p.output_dim = output_dim;
  return heads * recurrence_workspace_floats(p, is_backward);
}

}  // namespace
}  // namespace jax_attn::cuda

PYBIND11_MODULE(_cuda, module) {
  using namespace jax_attn;
  using namespace py::literals;
  bind_shared(module);
  JAX_ATTN_EXPORT(jax_attn_cuda_local_forward);
  JAX_ATTN_EXPORT(jax_attn_cuda_local_backward);
  JAX_ATTN_EXPORT(jax_attn_cuda_local_tangent);
  JAX_ATTN_EXPORT(jax_attn_cuda_local_step);
  JAX_ATTN_EXPORT(jax_attn_cuda_qk_product);
  JAX_ATTN_EXPORT(jax_attn_cuda_av_product);
  JAX_ATTN_EXPORT(jax_attn_cuda_avt_product);
  JAX_ATTN_EXPORT(jax_attn_cuda_self_referential_forward);
  JAX_ATTN_EXPORT(jax_attn_cuda_self_referential_backward);
  JAX_ATTN_EXPORT(jax_attn_cuda_preconditions);
  JAX_ATTN_EXPORT(jax_attn_cuda_report);
  module.attr("architectures") = JAX_ATTN_CUDA_ARCHS;
  module.attr("max_dim") = cuda::kMaxDim;
  module.attr("dim_step") = cuda::kDimStep;
  module.attr("max_tokens") = cuda::kMaxTokens;

  py::enum_<Element>(module, "Element", py::module_local())
      .value("float32", Element::kFloat32)
      .value("bfloat16", Element::kBFloat16)
      .value("float16", Element::kFloat16);
  py::enum_<cuda::Family>(module, "Family", py::module_local())
      .value("mma_sync", cuda::Family::kMmaSync)
      .value("wgmma", cuda::Family::kWgmma);
  py::enum_<cuda::Variant>(module, "Variant", py::module_local())
      .value("plain", cuda::Variant::kPlain)
      .value("wide", cuda::Variant::kWide)
      .value("general", cuda::Variant::kGeneral);
  module.def(
      "prefer",
      [](std::optional<cuda::Family> family, std::optional<cuda::Variant> variant, uint8_t shape,
         bool is_small) { cuda::prefer({family, variant, shape, false, is_small}); },
      "family"_a = py::none(), "variant"_a = py::none(), "shape"_a = 0, "is_small"_a = false);
  module.def("small_window_launches", cuda::small_window_launches);
  module.def("wgmma_launches", cuda::wgmma_launches);
  module.def("prove_wgmma_kernels", cuda::on_device(cuda::wgmma::prove));
  module.def("code_architecture", cuda::on_device(cuda::code_architecture));
  module.def("load_local_kernels", cuda::on_device(cuda::load_local_kernels));
  module.def("load_half_kernels", cuda::on_device(cuda::load_half_kernels));
  module.def("load_recurrence_kernels", cuda::on_device(cuda::load_recurrence_kernels));
  module.def("load_report_kernel", cuda::on_device(cuda::load_report_kernel));
  module.def("local_workspace_words", cuda::local_workspace_words, py::kw_only(), "rules"_a,
             "queries"_a, "keys"_a, "bias_shape"_a, "heads"_a, "kv_heads"_a, "head_dim"_a,
             "value_dim"_a, "additional"_a, "has_globals"_a, "is_backward"_a, "examples"_a);
  module.def("step_partial_words", cuda::step_partial_words, "value_dim"_a);
  module.def("recurrence_workspace_words", cuda::recurrence_workspace_words, py::kw_only(),
             "heads"_a, "dim"_a, "output_dim"_a, "is_backward"_a);
}
