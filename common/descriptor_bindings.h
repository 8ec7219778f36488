// Exports each descriptor as a Python class. It is built from keywords, and `attributes()` gives
// the typed NumPy scalars that an FFI call carries: raw struct bytes would put their padding into
// compilation cache keys.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "common/descriptors.h"

namespace jax_attn {

// The first parameter absorbs the field list's leading comma.
template <class, class... Fields>
auto init_from_fields() {
  return pybind11::init<Fields...>();
}

inline void bind_descriptors(pybind11::module_& module) {
  namespace py = pybind11;
#define JAX_ATTN_TYPE(type, name) , type
#define JAX_ATTN_KEYWORD(type, name) , py::arg(#name)
#define JAX_ATTN_PROPERTY(type, name) binding.def_readonly(#name, &Descriptor::name);
#define JAX_ATTN_SCALAR(type, name) scalars[#name] = py::make_scalar(self.name);
#define JAX_ATTN_BIND(Name)                                                     \
  {                                                                             \
    using Descriptor = Name;                                                    \
    py::class_<Descriptor> binding(module, #Name, py::module_local());          \
    binding.def(init_from_fields<void JAX_ATTN_FIELDS_##Name(JAX_ATTN_TYPE)>(), \
                py::kw_only() JAX_ATTN_FIELDS_##Name(JAX_ATTN_KEYWORD));        \
    binding.def("attributes", [](const Descriptor& self) {                      \
      py::dict scalars;                                                         \
      JAX_ATTN_FIELDS_##Name(JAX_ATTN_SCALAR);                                  \
      return scalars;                                                           \
    });                                                                         \
    JAX_ATTN_FIELDS_##Name(JAX_ATTN_PROPERTY)                                   \
  }
  JAX_ATTN_DESCRIPTORS(JAX_ATTN_BIND)
#undef JAX_ATTN_BIND
#undef JAX_ATTN_SCALAR
#undef JAX_ATTN_PROPERTY
#undef JAX_ATTN_KEYWORD
#undef JAX_ATTN_TYPE
}

}  // namespace jax_attn
