#include "quantize/stream/messages.h"

namespace bitwright {
namespace {

void put_tensor(ByteWriter& writer, const Tensor& tensor) {
  writer.put(tensor.dtype());
  writer.put(tensor.shape());
  writer.put(std::string_view(reinterpret_cast<const char*>(tensor.bytes()), tensor.byte_size()));
}

Tensor get_tensor(ByteReader& reader) {
  const auto dtype = reader.get<DType>();
  const auto shape = reader.get<Shape>();
  const auto elements = reader.get<std::string>();
  return Tensor::copy_of(dtype, shape, std::as_bytes(std::span(elements)));
}

}  // namespace

Bytes message_of(std::span<const Constant> constants) {
  ByteWriter writer;
  writer.put(constants.size());
  for (const Constant& constant : constants) put_tensor(writer, constant.load());
  return writer.take();
}

std::vector<Constant> read_message(std::string_view message, Spill& spill) {
  ByteReader reader(message);
  std::vector<Constant> constants;
  for (auto left = reader.get<std::size_t>(); left > 0; --left)
    constants.push_back(spill.keep(get_tensor(reader)));
  return constants;
}

TensorMap tensors_from(Ranks& ranks, int owner, const TensorMap& own) {
  if (ranks.size() == 1) return own;
  ByteWriter writer;
  for (const auto& [name, tensor] : ranks.rank() == owner ? own : TensorMap()) {
    writer.put(name);
    put_tensor(writer, tensor);
  }
  const std::vector<Bytes> all = ranks.all_gather(writer.take());
  TensorMap tensors;
  for (ByteReader reader(all.at(owner)); !reader.is_done();) {
    Tensor& tensor = tensors[reader.get<std::string>()];
    tensor = get_tensor(reader);
  }
  return tensors;
}

}  // namespace bitwright
