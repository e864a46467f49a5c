#include "quantize/stream/messages.h"

namespace bitwright {

Bytes message_of(std::span<const Constant> constants) {
  ByteWriter writer;
  writer.put(constants.size());
  for (const Constant& constant : constants) {
    const Tensor tensor = constant.load();
    writer.put(tensor.dtype());
    writer.put(tensor.shape());
    writer.put(std::string_view(reinterpret_cast<const char*>(tensor.bytes()), tensor.byte_size()));
  }
  return writer.take();
}

std::vector<Constant> read_message(std::string_view message, Spill& spill) {
  ByteReader reader(message);
  std::vector<Constant> constants;
  for (auto left = reader.get<std::size_t>(); left > 0; --left) {
    const auto dtype = reader.get<DType>();
    const auto shape = reader.get<Shape>();
    const auto elements = reader.get<std::string>();
    constants.push_back(spill.keep(Tensor(dtype, shape, elements.data())));
  }
  return constants;
}

}  // namespace bitwright
