// The kernels of one instruction set, and the choice among those that were built.
#pragma once

#include <string>
#include <vector>

#include "common/local_attention.h"
#include "common/products.h"
#include "common/self_referential.h"
#include "common/step.h"
#include "cpu/workers.h"

namespace jax_attn::cpu {

struct Kernels {
  const char* instruction_set;
  void (*local_forward)(const LocalForward&, const Workers&);
  void (*local_backward)(const LocalBackward&, const Workers&);
  void (*local_tangent)(const LocalTangent&, const Workers&);
  void (*local_step)(const LocalStep&, const Workers&);
  void (*qk)(const Product&, const Workers&);
  void (*av)(const Product&, const Workers&);
  void (*avt)(const Product&, const Workers&);
  void (*self_referential_forward)(const SelfReferentialForward&, const Workers&);
  void (*self_referential_backward)(const SelfReferentialBackward&, const Workers&);
};

// The sets that this processor runs, the fastest first.
std::vector<std::string> instruction_sets();

// The choice is made when a handler runs, so a compiled program is not tied to one processor.
const Kernels& active_kernels();

// For tests and benchmarks. Throws std::invalid_argument for a set that is not listed above.
void use_instruction_set(const std::string& name);

}  // namespace jax_attn::cpu
