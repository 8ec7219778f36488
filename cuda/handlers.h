// The XLA custom-call targets of the CUDA back end. Their buffers are those of common/calls.h,
// with a workspace as an extra first result.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_attn_cuda_local_forward);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_attn_cuda_local_backward);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_attn_cuda_local_tangent);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_attn_cuda_local_step);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_attn_cuda_qk_product);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_attn_cuda_av_product);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_attn_cuda_avt_product);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_attn_cuda_self_referential_forward);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_attn_cuda_self_referential_backward);

// It has no workspace, and it alone waits for the device.
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_attn_cuda_preconditions);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jax_attn_cuda_report);
