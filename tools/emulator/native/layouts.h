// Which lane holds which element, for mma.sync and ldmatrix. Values are numbered through a lane's
// registers, low half first. A test compares all of this with CuTe.
#pragma once

namespace emulator {

struct Element {
  int row, column;
};

// `per_word` is 2 for 16-bit operands and 1 for TF32. A is m x k, B is n x k and C is m x n.
constexpr Element a_element(int lane, int value, int per_word) {
  const int word = value / per_word;
  return {lane / 4 + word % 2 * 8, (word / 2 * 4 + lane % 4) * per_word + value % per_word};
}

constexpr Element b_element(int lane, int value, int per_word) {
  return {lane / 4, (value / per_word * 4 + lane % 4) * per_word + value % per_word};
}

constexpr Element c_element(int lane, int value) {
  return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2};
}

// For ldmatrix.x4: the lane that points at the row, and the half within it.
constexpr Element loaded_element(int lane, int value, bool transposed) {
  const int down = lane / 4, across = lane % 4 * 2 + value % 2, first_row = value / 2 * 8;
  return transposed ? Element{first_row + across, down} : Element{first_row + down, across};
}

}  // namespace emulator
