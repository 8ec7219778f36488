#include "cpu/handlers.h"

#include <cstring>

#include "common/attributes.h"
#include "common/preconditions.h"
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
                 ffi::Dictionary dictionary) {
  return guarded("jax_attn local attention", [&] {
    const Attributes attributes(dictionary);
    const auto call = read(attributes.buffers(operands, results), attributes.axes(),
                           attributes.get<ScoreRule>("score"));
    prepare(results);
    (active_kernels().*kernel)(call, borrow(pool));
  });
}

template <auto read, auto kernel>
ffi::Error self_referential(ffi::ThreadPool pool, ffi::RemainingArgs operands,
                            ffi::RemainingRets results, ffi::Dictionary dictionary) {
  return guarded("jax_attn self-referential attention", [&] {
    const Attributes attributes(dictionary);
    const auto call =
        read(attributes.buffers(operands, results), attributes.get<RecurrenceRule>("rule"));
    prepare(results);
    (active_kernels().*kernel)(call, borrow(pool));
  });
}

ffi::Error preconditions(ffi::AnyBuffer verdicts, ffi::Result<ffi::AnyBuffer> copy,
                         ffi::Dictionary dictionary) {
  return guarded("jax_attn", [&] {
    const auto messages = Attributes(dictionary).get<std::string_view>("messages");
    const int64_t count = count_verdicts(verdicts, *copy);
    enforce(static_cast<const Verdict*>(verdicts.untyped_data()), count, messages);
    if (count > 0) std::memcpy(copy->untyped_data(), verdicts.untyped_data(), copy->size_bytes());
  });
}

auto bind_kernel() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_local_forward,
                              (local<read_local_forward, &Kernels::local_forward>), bind_kernel());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_local_backward,
                              (local<read_local_backward, &Kernels::local_backward>),
                              bind_kernel());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_attn_self_referential_forward,
    (self_referential<read_self_referential_forward, &Kernels::self_referential_forward>),
    bind_kernel());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_attn_self_referential_backward,
    (self_referential<read_self_referential_backward, &Kernels::self_referential_backward>),
    bind_kernel());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_preconditions, preconditions,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attrs());

}  // namespace jax_attn::cpu
