// Replaces operator new, to make allocations fail.
#pragma once

#include <cstdint>

namespace standalone {

// Lets so many succeed, then fails one or, if `for_good`, all.
void fail_after(int64_t allocations, bool for_good);

// Tells whether any failed.
bool stop_failing();

// For this program's own allocations within a call.
struct Reliable {
  Reliable();
  ~Reliable();
};

}  // namespace standalone
