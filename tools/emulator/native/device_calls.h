// What a running kernel calls. Values travel by copy: an array whose address left the kernel would
// have every access to it checked.
#pragma once

#include <cstdint>

namespace emulator {

struct Extent {
  unsigned x;
};

struct Place {
  Extent thread, block;
};

template <class T>
struct Four {
  T a, b, c, d;
};

enum class Mma { kF16, kF16K8, kBf16, kTf32 };

extern Extent grid_extent;

// Constant for as long as a thread lives.
__attribute__((const)) Place place();
__attribute__((const)) int architecture();
__attribute__((const)) void* shared_memory();
__attribute__((const)) uint32_t shared_address(const void* pointer);

[[noreturn]] void trap(const char* reason);

bool barrier(bool flag, int line);
void sync_warp(unsigned lanes);
unsigned ballot(unsigned lanes, bool flag);
uint64_t shuffle(unsigned lanes, uint64_t value, int from);
Four<uint32_t> load_matrices(const void* row, bool transposed);
Four<float> mma(Mma kind, Four<float> c, Four<uint32_t> a, uint32_t b0, uint32_t b1);

void move_vector(void* to, const void* from, int bytes);
void move_if(bool is_wanted, float* to, const float* from);
void copy_async(void* shared, const void* global, int bytes, int read_bytes);
void commit_copies();
void wait_for_copy_groups(int groups);
void wait_for_copies();
void fence_shared();

namespace wgmma {

struct Form {
  int columns;
  bool is_bf16, is_row_major, adds;
};

// Registers travel by address here, so that every access to them is seen.
void mma(Form form, float* d, const uint32_t* a, uint64_t a_descriptor, uint64_t b_descriptor);
void fence_registers();
void commit();
void wait(int groups);

}  // namespace wgmma

namespace mbarrier {

void init(uint64_t* barrier, uint32_t arrivals);
void arrive(uint64_t* barrier);
void arrive_after_copies(uint64_t* barrier);
bool try_wait(uint64_t* barrier, uint32_t parity);

}  // namespace mbarrier

uint32_t slow_clock();
void set_registers(int count, bool grows);

uint32_t pack_f16(float low, float high);
uint32_t pack_bf16(float low, float high);
uint32_t to_tf32(float x);
uint16_t to_f16(float x);
float from_f16(uint16_t bits);
float exp2(float x);

}  // namespace emulator
