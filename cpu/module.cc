// The extension module jax_attn._cpu.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/bindings.h"
#include "cpu/handlers.h"
#include "cpu/kernels.h"

PYBIND11_MODULE(_cpu, module) {
  using namespace jax_attn;
  bind_shared(module);
  JAX_ATTN_EXPORT(jax_attn_local_forward);
  JAX_ATTN_EXPORT(jax_attn_local_backward);
  JAX_ATTN_EXPORT(jax_attn_local_tangent);
  JAX_ATTN_EXPORT(jax_attn_local_step);
  JAX_ATTN_EXPORT(jax_attn_qk_product);
  JAX_ATTN_EXPORT(jax_attn_av_product);
  JAX_ATTN_EXPORT(jax_attn_avt_product);
  JAX_ATTN_EXPORT(jax_attn_store_tokens);
  JAX_ATTN_EXPORT(jax_attn_self_referential_forward);
  JAX_ATTN_EXPORT(jax_attn_self_referential_backward);
  JAX_ATTN_EXPORT(jax_attn_preconditions);

  module.def("instruction_sets", cpu::instruction_sets);
  module.def("active_instruction_set", [] { return cpu::active_kernels().instruction_set; });
  module.def("use_instruction_set", cpu::use_instruction_set);
  module.def("plan_for_threads", [](int64_t count) { cpu::planned_threads = count; });
}
