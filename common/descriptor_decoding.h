// Lets a handler take any descriptor as `.Attr<Descriptor>(name)`.
#pragma once

#include "common/descriptors.h"
#include "xla/ffi/api/ffi.h"

// The extra level expands the field list before XLA's macro counts its arguments.
#define JAX_ATTN_REGISTER(...) XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(__VA_ARGS__);
#define JAX_ATTN_MEMBER(type, name) , ::xla::ffi::StructMember<type>(#name)
#define JAX_ATTN_DECODE(Name) \
  JAX_ATTN_REGISTER(jax_attn::Name JAX_ATTN_FIELDS_##Name(JAX_ATTN_MEMBER))
JAX_ATTN_DESCRIPTORS(JAX_ATTN_DECODE)
#undef JAX_ATTN_DECODE
#undef JAX_ATTN_MEMBER
#undef JAX_ATTN_REGISTER
