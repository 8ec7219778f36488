#include "cuda/device.h"

#include <stdexcept>
#include <string>

#include "cuda/probe.h"

namespace jax_attn::cuda {
namespace {

int attribute(cudaDeviceAttr which) {
  int device, value;
  check(cudaGetDevice(&device), "finding the device");
  check(cudaDeviceGetAttribute(&value, which, device), "reading the device's limits");
  return value;
}

bool means_no_code(cudaError_t status) {
  for (cudaError_t error : {cudaErrorNoKernelImageForDevice, cudaErrorInvalidDeviceFunction,
                            cudaErrorInvalidPtx, cudaErrorUnsupportedPtxVersion,
                            cudaErrorJitCompilerNotFound, cudaErrorJitCompilationDisabled}) {
    if (status == error) return true;
  }
  return false;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the thread's next caller would find it
  throw std::runtime_error(std::string(action) + " failed: " + cudaGetErrorString(status));
}

void use_device(int device) {
  const cudaError_t status = cudaSetDevice(device);
  if (status != cudaErrorInsufficientDriver) return check(status, "starting CUDA");
  throw std::runtime_error(
      "the NVIDIA driver is older than the nvcc that built the CUDA kernels; upgrade it, or "
      "reinstall jax_attn with the nvcc of the driver's CUDA version");
}

int code_architecture() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel());
  if (!means_no_code(status)) {
    check(status, "loading a kernel");
    return attributes.ptxVersion;
  }
  cudaGetLastError();
  const int own = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                  attribute(cudaDevAttrComputeCapabilityMinor);
  const std::string remedy =
      own < 75 ? "they need sm_75 or newer"
               : "reinstall jax_attn with JAX_ATTN_CUDA_ARCHS=" + std::to_string(own);
  throw std::runtime_error("the CUDA kernels were built for " JAX_ATTN_CUDA_ARCHS
                           " and do not load on this sm_" +
                           std::to_string(own) + " GPU; " + remedy);
}

void load_kernel(const void* kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
}

Device::Device(cudaStream_t stream)
    : stream_(stream),
      multiprocessors_(attribute(cudaDevAttrMultiProcessorCount)),
      block_shared_(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)),
      reserved_shared_(attribute(cudaDevAttrReservedSharedMemoryPerBlock)),
      multiprocessor_shared_(attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor)) {}

int Device::resident_blocks(int shared_bytes) const {
  if (shared_bytes > block_shared_) return 0;
  return multiprocessor_shared_ / (shared_bytes + reserved_shared_);
}

void Device::clear(void* memory, int64_t bytes) const {
  if (bytes > 0) check(cudaMemsetAsync(memory, 0, bytes, stream_), "clearing a buffer");
}

cudaLaunchConfig_t Device::configure(const void* kernel, int64_t blocks, int threads,
                                     int shared_bytes) const {
  // The permission is for one kernel on one device. Always asking for the most keeps concurrent
  // calls from lowering it under each other.
  constexpr int kAllowedUnasked = 48 * 1024;
  if (shared_bytes > kAllowedUnasked) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, block_shared_),
          "reserving shared memory");
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream_;
  return config;
}

}  // namespace jax_attn::cuda
