#include "cpu/handlers.h"

#include <cstring>

#include "common/attributes.h"
#include "common/preconditions.h"
#include "cpu/kernels.h"
#include "cpu/pages.h"

namespace jax_attn::cpu {
namespace {

Workers borrow(ffi::ThreadPool& pool) {
  return {planned_threads > 0 ? planned_threads : pool.num_threads(),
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

ffi::Error step(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                ffi::Dictionary dictionary) {
  return guarded("jax_attn local attention", [&] {
    const Attributes attributes(dictionary);
    active_kernels().local_step(
        read_local_step(attributes.buffers(operands, results), attributes.axes(),
                        attributes.get<ScoreRule>("score"), attributes.get<StepRule>("step")),
        borrow(pool));
  });
}

template <auto read, auto kernel>
ffi::Error product(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary dictionary) {
  return guarded("jax_attn's half of an attention", [&] {
    const Attributes attributes(dictionary);
    const Product call = read(attributes.buffers(operands, results), attributes.axes(),
                              attributes.get<ProductRule>("product"));
    prepare(results);
    (active_kernels().*kernel)(call, borrow(pool));
  });
}

// See jax_attn/_ops/storing.py.
ffi::Error store_tokens(ffi::Buffer<ffi::BF16> cache, ffi::Buffer<ffi::BF16> tokens,
                        ffi::Buffer<ffi::S32> slots, ffi::ResultBuffer<ffi::BF16> result) {
  return guarded("jax_attn's cache", [&] {
    const auto shape_of = [](auto buffer) {
      return Shape(buffer.dimensions().begin(), buffer.dimensions().end());
    };
    Shape shape = shape_of(cache), by_token = shape_of(slots);
    require(result->typed_data() == cache.typed_data(), "the result must be the cache itself");
    require(!by_token.empty() && by_token.size() <= shape.size(), "slots must have a token axis");
    const int64_t length = by_token.back(),
                  room = std::exchange(shape[by_token.size() - 1], length);
    require(
        shape == shape_of(tokens) && std::equal(by_token.begin(), by_token.end(), shape.begin()),
        "the tokens and slots must suit the cache");
    for (int64_t i = 0, count = slots.element_count(); i < count; ++i) {
      const int64_t slot = slots.typed_data()[i], size = tokens.element_count() / count;
      if (slot < 0 || slot >= room) continue;
      std::copy_n(tokens.typed_data() + i * size, size,
                  result->typed_data() + (i / length * room + slot) * size);
    }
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
    const Attributes attributes(dictionary);
    const int64_t count = count_verdicts(verdicts, *copy);
    enforce(static_cast<const Verdict*>(verdicts.untyped_data()), count,
            attributes.get<std::string_view>("messages"), attributes.get<bool>("may_raise"));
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
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_local_tangent,
                              (local<read_local_tangent, &Kernels::local_tangent>), bind_kernel());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_local_step, step, bind_kernel());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_qk_product, (product<read_qk, &Kernels::qk>), bind_kernel());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_av_product, (product<read_av, &Kernels::av>), bind_kernel());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_avt_product, (product<read_avt, &Kernels::avt>),
                              bind_kernel());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_attn_store_tokens, store_tokens,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::Buffer<ffi::BF16>>()
                                  .Arg<ffi::Buffer<ffi::BF16>>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .Ret<ffi::Buffer<ffi::BF16>>());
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
