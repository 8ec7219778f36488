// For each lane and value, prints an operand's name, the emulator's element and CuTe's.
#include "tools/emulator/native/layouts.h"

#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

using namespace cute;
using namespace emulator;

// CuTe numbers a matrix's elements down its columns.
template <class Layout, class Ours>
void compare(const char* name, char operand, Layout layout, int rows, Ours ours) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < size<1>(layout); ++value) {
      const Element element = ours(lane, value);
      std::printf("%s.%c %d %d\n", name, operand, element.row + rows * element.column,
                  int(layout(lane, value)));
    }
  }
}

template <class Operation>
void compare_mma(const char* name, int per_word) {
  using Traits = MMA_Traits<Operation>;
  compare(name, 'a', typename Traits::ALayout{}, 16,
          [&](int lane, int value) { return a_element(lane, value, per_word); });
  compare(name, 'b', typename Traits::BLayout{}, 8,
          [&](int lane, int value) { return b_element(lane, value, per_word); });
  compare(name, 'c', typename Traits::CLayout{}, 16, c_element);
}

// Both of a copy's layouts map a lane and a bit to one numbering of all the bits.
template <class Operation>
void compare_load(const char* name, bool transposed) {
  using Traits = Copy_Traits<Operation>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Element from = loaded_element(lane, value, transposed);
      std::printf("%s %d %d\n", name, int(typename Traits::SrcLayout{}(from.row, 16 * from.column)),
                  int(typename Traits::DstLayout{}(lane, 16 * value)));
    }
  }
}

int main() {
  compare_mma<SM80_16x8x16_F32F16F16F32_TN>("f16", 2);
  compare_mma<SM80_16x8x16_F32BF16BF16F32_TN>("bf16", 2);
  compare_mma<SM80_16x8x8_F32TF32TF32F32_TN>("tf32", 1);
  compare_mma<SM75_16x8x8_F32F16F16F32_TN>("f16_k8", 2);
  compare_load<SM75_U32x4_LDSM_N>("load", false);
  compare_load<SM75_U16x8_LDSM_T>("load_transposed", true);
}
