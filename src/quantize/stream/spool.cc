#include "quantize/stream/spool.h"

#include "cluster/bytes.h"

namespace bitwright {

// A record is the length of its header, the header, and each array's elements.
void Spool::add(const Batch& batch) {
  ByteWriter writer;
  writer.put(batch.origin);
  writer.put(batch.rows);
  for (const auto& [name, array] : batch.arrays) {
    writer.put(name);
    writer.put(array.dtype());
    writer.put(array.shape());
  }
  const Bytes header = to_bytes(writer.take());
  offsets_.push_back(file_.append(std::as_bytes(std::span(header))));
  for (const auto& [name, array] : batch.arrays) file_.append({array.bytes(), array.byte_size()});
}

Batch Spool::read(Index i) const {
  std::uint64_t offset = offsets_.at(i);
  std::uint64_t length = 0;
  offset = file_.read(offset, std::as_writable_bytes(std::span(&length, 1)));
  Bytes header(length, '\0');
  offset = file_.read(offset, std::as_writable_bytes(std::span(header)));

  ByteReader reader(header);
  Batch batch;
  batch.origin = reader.get<std::string>();
  batch.rows = reader.get<Index>();
  while (!reader.is_done()) {
    Tensor& array = batch.arrays[reader.get<std::string>()];
    const auto dtype = reader.get<DType>();
    array = Tensor(dtype, reader.get<Shape>());
    offset = file_.read(offset, {array.bytes(), array.byte_size()});
  }
  return batch;
}

}  // namespace bitwright
