// Runs one custom call as XLA would, and writes its results to standard output.
//
// It exits with 2 when the handler refuses the call. With --list, it names its instruction sets.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

#include "cpu/handlers.h"
#include "cpu/kernels.h"
#include "tests/standalone/allocations.h"
#include "tests/standalone/request.h"

struct XLA_FFI_Error {
  XLA_FFI_Error_Code code;
  std::string message;
};

struct XLA_FFI_ExecutionContext {
  int64_t threads;
  std::vector<std::thread> helpers;
};

namespace standalone {
namespace {

XLA_FFI_Api make_api() {
  XLA_FFI_Api api{};
  api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) {
    const Reliable reliable;
    return new XLA_FFI_Error{args->errc, args->message};
  };
  api.XLA_FFI_ThreadPool_NumThreads = [](XLA_FFI_ThreadPool_NumThreads_Args* args) {
    *args->num_threads = args->ctx->threads;
    return static_cast<XLA_FFI_Error*>(nullptr);
  };
  api.XLA_FFI_ThreadPool_Schedule = [](XLA_FFI_ThreadPool_Schedule_Args* args) {
    const Reliable reliable;
    args->ctx->helpers.emplace_back(args->task, args->data);
    return static_cast<XLA_FFI_Error*>(nullptr);
  };
  return api;
}

using Error = std::unique_ptr<XLA_FFI_Error>;

// Gives the handler's error, if any, and whether an allocation failed.
std::pair<Error, bool> call(Request& request, int64_t allocations = INT64_MAX,
                            bool for_good = false) {
  using namespace jax_attn::cpu;
  static const XLA_FFI_Api api = make_api();
  static const std::map<std::string, XLA_FFI_Handler*> handlers = {
      {"jax_attn_local_forward", jax_attn_local_forward},
      {"jax_attn_local_backward", jax_attn_local_backward},
      {"jax_attn_local_tangent", jax_attn_local_tangent},
      {"jax_attn_local_step", jax_attn_local_step},
      {"jax_attn_qk_product", jax_attn_qk_product},
      {"jax_attn_av_product", jax_attn_av_product},
      {"jax_attn_avt_product", jax_attn_avt_product},
      {"jax_attn_self_referential_forward", jax_attn_self_referential_forward},
      {"jax_attn_self_referential_backward", jax_attn_self_referential_backward}};
  XLA_FFI_Handler* handler = handlers.at(request.target);
  XLA_FFI_ExecutionContext context{request.threads, {}};
  request.frame.api = &api;
  request.frame.ctx = &context;
  // NaN, wherever the kernel fails to write.
  for (Bytes* result : request.results) result->assign(result->size(), '\xff');

  fail_after(allocations, for_good);
  Error error(handler(&request.frame));
  for (std::thread& helper : context.helpers) helper.join();
  return {std::move(error), stop_failing()};
}

Bytes results(const Request& request) {
  Bytes all;
  for (const Bytes* result : request.results) all.insert(all.end(), result->begin(), result->end());
  return all;
}

// Fails each allocation in turn. A call may only give the right results or report the failure.
void fail_every_allocation(Request& request, const Bytes& expected) {
  int64_t reported = 0;
  for (const bool for_good : {false, true}) {
    for (int64_t allocations = 0;; ++allocations) {
      const auto [error, any_failed] = call(request, allocations, for_good);
      if (error ? error->code != XLA_FFI_Error_Code_RESOURCE_EXHAUSTED
                : results(request) != expected) {
        std::fprintf(stderr, "wrong after %ld allocations\n", long{allocations});
        std::exit(1);
      }
      reported += error != nullptr;
      if (!any_failed) break;
    }
  }
  std::fprintf(stderr, "reported %ld failed allocations\n", long{reported});
}

}  // namespace
}  // namespace standalone

int main(int argc, char**) {
  using namespace standalone;
  if (argc > 1) {
    for (const std::string& name : jax_attn::cpu::instruction_sets()) std::puts(name.c_str());
    return 0;
  }
  Request request;
  jax_attn::cpu::use_instruction_set(request.instruction_set);
  if (const Error error = call(request).first) {
    std::fputs(error->message.c_str(), stderr);
    return 2;
  }
  const Bytes expected = results(request);
  if (request.fails_allocations) fail_every_allocation(request, expected);
  if (!expected.empty()) std::fwrite(expected.data(), expected.size(), 1, stdout);
}
