// The emulator's controls. The same library also holds cuda/module.cc's module, unchanged.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/window.h"
#include "cuda/local/tiling.h"
#include "cuda/local/wgmma/proof.h"
#include "cuda/self_referential/plan.h"
#include "tools/emulator/native/custom_calls.h"
#include "tools/emulator/native/machine.h"
#include "tools/emulator/native/planted.h"
#include "xla/ffi/api/ffi.h"

namespace emulator {
namespace {

namespace ffi = xla::ffi;
namespace py = pybind11;

ffi::Error run_planted(cudaStream_t stream, ffi::Buffer<ffi::F32> in,
                       ffi::ResultBuffer<ffi::F32> out, int32_t number) {
  const PlantedCall call = {static_cast<Bug>(number), in.typed_data(), out->typed_data(),
                            static_cast<int>(in.element_count())};
  // These ignore their errors.
  float first = 0;
  void* memory = nullptr;
  if (call.bug == Bug::allocates) cudaMalloc(&memory, sizeof(first));
  if (call.bug == Bug::frees) cudaFree(memory);
  if (call.bug == Bug::copies_to_the_host) cudaMemcpy(&first, call.in, 4, cudaMemcpyDeviceToHost);
  if (call.bug == Bug::polls_the_stream) cudaStreamQuery(stream);
  if (call.bug == Bug::waits_for_the_stream) cudaStreamSynchronize(stream);
  if (call.bug == Bug::waits_for_the_device) cudaDeviceSynchronize();
  if (call.bug == Bug::launches_nothing) return ffi::Error::Success();
  if (call.bug == Bug::host_reads_an_operand && std::isnan(call.in[0])) {
    return ffi::Error::Internal("the operand is not there yet");
  }

  cudaLaunchConfig_t config = {
      dim3(call.count / kPlantedTile), dim3(kPlantedThreads),
      call.bug == Bug::too_much_shared ? 49 * 1024 : kPlantedTile * sizeof(float),
      call.bug == Bug::wrong_stream ? nullptr : stream};
  void (*kernel)(PlantedCall) = reverse_tiles;
  if (call.bug >= Bug::none_in_pipeline) {
    kernel = sum_squares;
    config = {1, 384, kPlantedPipelineBytes, stream};
  } else if (call.bug >= Bug::none_in_wgmma) {
    kernel = multiply_twice;
    config = {1, call.bug == Bug::half_a_warpgroup ? 64 : 128, kPlantedMatrixBytes + 128, stream};
  }
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, call);
  return status == cudaSuccess ? ffi::Error::Success()
                               : ffi::Error::Internal(cudaGetErrorString(status));
}

XLA_FFI_DEFINE_HANDLER(planted, run_planted,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<cudaStream_t>>()
                           .Arg<ffi::Buffer<ffi::F32>>()
                           .Ret<ffi::Buffer<ffi::F32>>()
                           .Attr<int32_t>("bug"),
                       {ffi::Traits::kCmdBufferCompatible});

void configure(int architecture, int code_architecture, int multiprocessors, int block_shared,
               int reserved_shared, bool counts_conflicts, std::optional<int64_t> last_blocks,
               std::optional<int> failing_call, bool misreads_descriptors) {
  const std::lock_guard lock(machine.mutex);
  machine.settings = {architecture, code_architecture, multiprocessors,
                      block_shared, reserved_shared,   counts_conflicts,
                      last_blocks,  failing_call,      misreads_descriptors};
  machine.shared_allowances.clear();
  machine.loaded.clear();
  machine.launches.clear();
  machine.calls = 0;
  ++machine.ordinal;
}

// For so many sequences, with as many outputs as inputs, on the present chip.
py::dict plan_recurrence(int64_t sequences, int64_t dim, bool is_backward) {
  using namespace py::literals;
  const jax_attn::SelfReferential p = {{}, sequences, 1, 1, dim, dim, {}, {}};
  const auto plan = jax_attn::cuda::plan_recurrence(
      p, is_backward, {machine.settings.multiprocessors, machine.settings.block_shared});
  const int64_t all_cells = (1 + is_backward) * int64_t{plan.bands} * plan.slabs;
  return py::dict("kernel_bands"_a = plan.kernel_bands, "threads"_a = 32 * plan.warps,
                  "parts"_a = plan.parts, "shared_bytes"_a = 4 * plan.shared_floats(),
                  "vectors_on_chip"_a = plan.vectors_on_chip,
                  "cells"_a = py::make_tuple(all_cells - plan.cells, plan.shared_cells,
                                             plan.cells - plan.shared_cells));
}

}  // namespace

PYBIND11_MODULE(_emulator, module) {
  using namespace py::literals;
  py::class_<Launch>(module, "Launch")
      .def_readonly("kernel", &Launch::kernel)
      .def_readonly("blocks", &Launch::blocks)
      .def_readonly("threads", &Launch::threads)
      .def_readonly("shared_bytes", &Launch::shared_bytes)
      .def_readonly("row_tile", &Launch::row_tile)
      .def_readonly("column_tile", &Launch::column_tile)
      .def_readonly("warp_rows", &Launch::warp_rows)
      .def_readonly("warp_halo", &Launch::warp_halo)
      .def_readonly("parts", &Launch::parts)
      .def_readonly("multiply_adds", &Launch::multiply_adds)
      .def_readonly("was_loaded", &Launch::was_loaded)
      .def_readonly("barriers", &Launch::barriers)
      .def_readonly("bytes_read", &Launch::bytes_read)
      .def_readonly("bytes_written", &Launch::bytes_written)
      .def_readonly("words", &Launch::words)
      .def_readonly("sectors", &Launch::sectors)
      .def_readonly("wavefronts", &Launch::wavefronts)
      .def_readonly("conflicts", &Launch::conflicts);

  module.def("configure", configure, "architecture"_a, "code_architecture"_a, "multiprocessors"_a,
             "block_shared"_a, "reserved_shared"_a, "counts_conflicts"_a, "last_blocks"_a,
             "failing_call"_a, "misreads_descriptors"_a);
  module.def("launches", [] {
    const std::lock_guard lock(machine.mutex);
    return machine.launches;
  });
  module.def("calls", [] { return machine.calls; });
  module.def("tiling_searches", jax_attn::cuda::tiling_searches);
  module.def("forget_proofs", jax_attn::cuda::wgmma::forget_proofs);
  module.def("on_host", [](const py::capsule& handler) {
    const auto original = reinterpret_cast<XLA_FFI_Handler*>(handler.get_pointer());
    return py::capsule(reinterpret_cast<void*>(on_host(original)));
  });

  module.attr("planted") = py::capsule(reinterpret_cast<void*>(planted));
  py::dict bugs;
#define EMULATOR_ENTRY(name) bugs[#name] = static_cast<int>(Bug::name);
  EMULATOR_BUGS(EMULATOR_ENTRY)
#undef EMULATOR_ENTRY
  module.attr("bugs") = bugs;

  // Gives a token's keys, and the queries that see it.
  module.def("window", [](int before, int after, int stride, bool shifts, bool causal, int rank,
                          int members) {
    const jax_attn::Window window({before, after, stride, 1, 0, shifts, causal});
    const auto keys = window.keys(rank, members), queries = window.queries(rank, members);
    return std::pair(std::pair(keys.begin, keys.end), std::pair(queries.begin, queries.end));
  });
  module.def("divide", [](uint32_t n, uint32_t d) { return n / jax_attn::Divisor(d); });
  module.def("plan_recurrence", plan_recurrence);
  module.def("to_f16", to_f16);
  module.def("from_f16", from_f16);
}

}  // namespace emulator
