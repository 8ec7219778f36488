#include "cpu/handlers.h"

#include "common/calls.h"
#include "common/descriptor_decoding.h"
#include "cpu/kernels.h"
#include "cpu/pages.h"

namespace jax_attn::cpu {
namespace {

Workers borrow(ffi::ThreadPool& pool) {
  return {pool.num_threads(),
          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

void prepare(const ffi::RemainingRets& results) {
  for (size_t i = 0; i < results.size(); ++i) {
    if (auto result = results.get<ffi::AnyBuffer>(i); result.has_value()) {
      prefer_huge_pages((*result)->untyped_data(), (*result)->size_bytes());
    }
  }
}

template <auto read, auto kernel>
ffi::Error local(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Span<const int32_t> head_axes, AxisRule axis0, AxisRule axis1, AxisRule axis2,
                 ScoreRule score) {
  return guarded("jax_attn local attention", [&] {
    const auto call = read({operands, results, head_axes}, {axis0, axis1, axis2}, score);
    prepare(results);
    (active_kernels().*kernel)(call, borrow(pool));
  });
}

template <auto read, auto kernel>
ffi::Error self_referential(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                            ffi::RemainingRets results, ffi::Span<const int32_t> head_axes,
                            RecurrenceRule rule) {
  return guarded("jax_attn self-referential attention", [&] {
    const auto call = read({operands, results, head_axes}, rule);
    prepare(results);
    (active_kernels().*kernel)(call, borrow(pool));
  });
}

auto bind_buffers() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<ffi::Span<const int32_t>>("head_axes");
}

auto bind_local() {
  return bind_buffers()
      .Attr<AxisRule>("axis0")
      .Attr<AxisRule>("axis1")
      .Attr<AxisRule>("axis2")
      .Attr<ScoreRule>("score");
}

auto bind_self_referential() { return bind_buffers().Attr<RecurrenceRule>("rule"); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_local_forward,
                              (local<read_local_forward, &Kernels::local_forward>), bind_local());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_local_backward,
                              (local<read_local_backward, &Kernels::local_backward>), bind_local());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_attn_self_referential_forward,
    (self_referential<read_self_referential_forward, &Kernels::self_referential_forward>),
    bind_self_referential());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_attn_self_referential_backward,
    (self_referential<read_self_referential_backward, &Kernels::self_referential_backward>),
    bind_self_referential());

}  // namespace jax_attn::cpu
