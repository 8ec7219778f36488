// Kernels are compiled with -fsanitize=thread and linked with these in place of its runtime, so
// that each of their loads and stores is checked with no change to their source.
#include "tools/emulator/native/block.h"
#include "tools/emulator/native/memory.h"

using emulator::Access;

#define CHECK(bytes, alignment, access) \
  if (emulator::running)                \
  emulator::check_access(address, bytes, alignment, access, __builtin_return_address(0))

#define HOOKS(bytes, alignment)                                                      \
  void __tsan_read##bytes(void* address) { CHECK(bytes, alignment, Access::kRead); } \
  void __tsan_write##bytes(void* address) { CHECK(bytes, alignment, Access::kWrite); }

extern "C" {

void __tsan_init() {}

HOOKS(1, 1)
HOOKS(2, 2)
HOOKS(4, 4)
HOOKS(8, 8)
HOOKS(16, 8)  // g++ also uses it for two 8-byte members. Vectors go through `move_vector`

void __tsan_read_range(void* address, size_t bytes) { CHECK(bytes, 1, Access::kRead); }
void __tsan_write_range(void* address, size_t bytes) { CHECK(bytes, 1, Access::kWrite); }
}
