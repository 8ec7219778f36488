#include "tools/emulator/native/custom_calls.h"

#include <array>
#include <deque>
#include <utility>

#include "tools/emulator/native/machine.h"
#include "tools/emulator/native/memory.h"
#include "xla/ffi/api/ffi.h"

namespace emulator {
namespace {

// XLA packs buffers side by side, where an overrun would land in a valid one. So each moves to
// memory of its own, unless it is too large to copy.
class DeviceBuffer {
 public:
  DeviceBuffer(const void* host, std::string name, bool is_result)
      : view(*static_cast<const XLA_FFI_Buffer*>(host)),
        host_(view.data),
        bytes_(xla::ffi::AnyBuffer(&view).size_bytes()) {
    if (bytes_ < kLargestCopy) {
      storage_.resize(bytes_ + 2 * kMargin, '\xff');
      view.data = storage_.data() + kMargin;
    }
    add_buffer(std::move(name), view.data, bytes_, is_result);
  }

  void fill() const {
    if (view.data != host_ && bytes_ > 0) std::memcpy(view.data, host_, bytes_);
  }

  void copy_back() const {
    if (view.data != host_ && bytes_ > 0) std::memcpy(host_, view.data, bytes_);
  }

  XLA_FFI_Buffer view;

 private:
  static constexpr size_t kMargin = 1 << 14, kLargestCopy = 1 << 26;

  void* host_;
  size_t bytes_;
  std::vector<char> storage_;
};

XLA_FFI_Error* give_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = machine.stream();
  return nullptr;
}

XLA_FFI_Error* make_error(const XLA_FFI_Api* api, const std::string& message) {
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message.c_str(),
                                    XLA_FFI_Error_Code_INTERNAL};
  return api->XLA_FFI_Error_Create(&args);
}

// Gives the first fault, or nothing.
std::string replay(const Graph& graph) {
  if (!graph.refusal.empty()) return graph.refusal;
  if (graph.is_captured && graph.nodes.empty()) return "the captured graph is empty";
  for (const auto& node : graph.nodes) {
    if (std::string fault = node(); !fault.empty()) return fault;
  }
  return "";
}

bool joins_graphs(XLA_FFI_Handler* handler, XLA_FFI_CallFrame frame) {
  XLA_FFI_Metadata metadata = {};
  metadata.struct_size = XLA_FFI_Metadata_STRUCT_SIZE;
  XLA_FFI_Metadata_Extension question = {
      {XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata, nullptr}, &metadata};
  frame.extension_start = &question.extension_base;
  return !handler(&frame) && metadata.traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
}

XLA_FFI_Error* run(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* original) {
  const auto* extension = original->extension_start;  // its type's name varies with jaxlib
  if (extension && extension->type == XLA_FFI_Extension_Metadata) return handler(original);

  const std::lock_guard lock(machine.mutex);
  forget_buffers();
  std::deque<DeviceBuffer> operands, results;
  std::vector<void*> args, rets;
  for (int64_t i = 0; i < original->args.size; ++i) {
    args.push_back(
        &operands.emplace_back(original->args.args[i], "operand " + std::to_string(i), false).view);
  }
  for (int64_t i = 0; i < original->rets.size; ++i) {
    rets.push_back(
        &results.emplace_back(original->rets.rets[i], "result " + std::to_string(i), true).view);
  }
  XLA_FFI_Api api = *original->api;
  api.XLA_FFI_Stream_Get = give_stream;
  XLA_FFI_CallFrame frame = *original;
  frame.api = &api;
  frame.args.args = args.data();
  frame.rets.rets = rets.data();
  machine.graph = {};
  machine.graph.is_captured = joins_graphs(handler, frame);

  // A graph runs after its capture, so a handler that reads an operand finds NaN there.
  const auto fill_operands = [&] {
    for (const DeviceBuffer& operand : operands) operand.fill();
  };
  if (!machine.graph.is_captured) fill_operands();
  if (XLA_FFI_Error* error = handler(&frame)) return error;
  if (machine.graph.is_captured) fill_operands();
  if (const std::string fault = replay(machine.graph); !fault.empty()) {
    return make_error(original->api, fault);
  }

  for (size_t i = 0; i < results.size(); ++i) {
    const XLA_FFI_Buffer& view = results[i].view;
    if (i == 0 && view.dtype == XLA_FFI_DataType_U32) continue;
    if (!machine.settings.last_blocks && !is_wholly_written(view.data)) {
      return make_error(original->api, "part of result " + std::to_string(i) + " is never written");
    }
    results[i].copy_back();
  }
  return nullptr;
}

// A handler is a bare function, so each needs one of its own to know which it stands for.
constexpr size_t kSlots = 16;
std::vector<XLA_FFI_Handler*> handlers;

template <size_t... kSlot>
constexpr std::array<XLA_FFI_Handler*, kSlots> make_slots(std::index_sequence<kSlot...>) {
  return {[](XLA_FFI_CallFrame* frame) { return run(handlers[kSlot], frame); }...};
}

}  // namespace

XLA_FFI_Handler* on_host(XLA_FFI_Handler* handler) {
  handlers.push_back(handler);
  return make_slots(std::make_index_sequence<kSlots>()).at(handlers.size() - 1);
}

}  // namespace emulator
