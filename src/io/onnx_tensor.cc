#include "io/onnx_tensor.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>

#include "base/dtype.h"
#include "base/input_limits.h"
#include "io/convert.h"
#include "io/onnx_message.h"

namespace bitwright::onnx {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little, "ONNX's raw data is used as it lies");

constexpr std::size_t kMostPassedBytes = 1 << 18;
constexpr std::size_t kLargestEagerList = 1 << 14;  // bytes

void require_fit(const TensorType& type, std::size_t found) {
  const std::size_t needed = byte_size(type.dtype, element_count(type.shape));
  if (found != needed) fail("{} takes {} bytes, but its data has {}", to_string(type), needed, found);
}

// Where a tensor's raw elements lie.
struct StoredTensor {
  TensorType type;
  std::shared_ptr<const SourceFile> file;
  std::uint64_t offset;
  std::shared_ptr<const SourceFile> model;  // if the elements are in another file

  Tensor read(const Shape& shape, Index first_element, Index pieces = 1, Index stride = 0) const {
    Tensor result(type.dtype, shape);
    if (model) model->check_unchanged();
    file->read(offset + byte_size(type.dtype, first_element), {result.bytes(), result.byte_size()}, pieces,
               byte_size(type.dtype, stride));
    return with_plain_booleans(std::move(result));
  }
};

Constant stored_constant(const StoredTensor& stored, std::size_t length) {
  require_fit(stored.type, length);
  Constant::Recipe recipe{[stored] { return stored.read(stored.type.shape, 0); }};
  const std::size_t rank = dtype_bits(stored.type.dtype) >= 8 ? stored.type.shape.size() : 0;
  if (rank >= 1) {
    recipe.rows = [stored](Index first, Index count) {
      Shape shape = stored.type.shape;
      shape[0] = count;
      return stored.read(shape, first * element_count(shape, 1, rank_of(shape)));
    };
  }
  if (rank == 2) {
    recipe.columns = [stored](Index first, Index count) {
      const Shape& shape = stored.type.shape;
      return stored.read({shape[0], count}, first, shape[0], shape[1]);
    };
  }
  return Constant::from_recipe(stored.type, std::move(recipe));
}

// Every integer list holds one element, or one byte of packed elements, in the low bytes of each number.
Tensor decode_number_lists(const TensorType& type, std::string_view proto) {
  std::vector<float> floats;
  std::vector<double> doubles;
  std::vector<std::int64_t> integers;
  for (Message fields(proto); fields.next();) {
    if (fields.is(tensor::float_data)) fields.append(floats);
    if (fields.is(tensor::double_data)) fields.append(doubles);
    if (fields.is(tensor::int32_data) || fields.is(tensor::int64_data) || fields.is(tensor::uint64_data)) {
      fields.append(integers);
    }
  }
  const std::size_t width = byte_size(type.dtype, 1);
  std::vector<std::byte> narrowed(integers.size() * width);
  for (std::size_t i = 0; i < integers.size(); ++i) {
    std::memcpy(&narrowed[i * width], &integers[i], std::min(width, sizeof integers[i]));
  }
  std::span<const std::byte> bytes = narrowed;
  if (type.dtype == DType::f32 || type.dtype == DType::c64) bytes = std::as_bytes(std::span(floats));
  if (type.dtype == DType::f64 || type.dtype == DType::c128) bytes = std::as_bytes(std::span(doubles));
  require_fit(type, bytes.size());
  return with_plain_booleans(Tensor::copy_of(type.dtype, type.shape, bytes));
}

std::size_t parse_count(const std::string& digits) {
  std::size_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || end != digits.data() + digits.size()) {
    fail("\"{}\" is not an offset or length of external data", digits);
  }
  return value;
}

bool is_inside(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

}  // namespace

struct TensorReader::Header {
  std::string name;
  std::int64_t type_code = 0;
  TensorType type;
  std::optional<std::string_view> raw;
  bool is_external = false;
  std::map<std::string, std::string> external;
};

TensorReader::TensorReader(const fs::path& path)
    : path_(path), file_(std::make_shared<SourceFile>(path)), mapping_(path) {}

// Reading one byte can map megabytes around it.
void TensorReader::pass(std::string_view part) {
  passed_bytes_ += part.size();
  if (passed_bytes_ < kMostPassedBytes) return;
  mapping_.evict(mapping_.bytes());
  passed_bytes_ = 0;
}

std::uint64_t TensorReader::bytes_mapped() const {
  std::uint64_t total = file_->size();
  for (const auto& [location, file] : external_files_) total += file->size();
  return total;
}

std::vector<fs::path> TensorReader::external_paths() const {
  std::vector<fs::path> paths;
  for (const auto& [location, file] : external_files_) paths.push_back(file->path());
  return paths;
}

NamedConstant TensorReader::read(std::string_view proto) {
  Header header;
  for (Message fields(proto); fields.next();) {
    if (fields.is(tensor::name)) header.name = fields.string();
    if (fields.is(tensor::dims)) fields.append(header.type.shape);
    if (fields.is(tensor::data_type)) header.type_code = fields.integer();
    if (fields.is(tensor::raw_data)) header.raw = fields.bytes();
    if (fields.is(tensor::data_location)) header.is_external = fields.integer() == tensor::kExternal;
    if (fields.is(tensor::external_data)) header.external.insert(fields.key_and_value());
  }
  const Constant constant = with_context(text("tensor \"{}\"", header.name), [&] {
    header.type.dtype = dtype_from_code(header.type_code);
    require_possible_shape(header.type.shape);
    return read_elements(header, proto);
  });
  pass(proto);
  return {header.name, constant};
}

Constant TensorReader::read_elements(const Header& header, std::string_view proto) {
  if (dtype_bits(header.type.dtype) == 0) {  // refused when loaded, so that the model can still be inspected
    return {header.type, [type = header.type] { return Tensor(type.dtype, type.shape); }};
  }
  if (header.is_external) return read_external(header);
  return header.raw ? read_raw(header.type, *header.raw) : read_number_lists(header.type, proto);
}

Constant TensorReader::read_raw(const TensorType& type, std::string_view bytes) const {
  const auto offset = static_cast<std::uint64_t>(bytes.data() - file_contents().data());
  return stored_constant({type, file_, offset}, bytes.size());
}

// One packed list of floats is raw data by another name. Any other is decoded now, for its faults, and a long
// one again whenever it is loaded.
Constant TensorReader::read_number_lists(const TensorType& type, std::string_view proto) {
  if (proto.size() <= kLargestEagerList) return decode_number_lists(type, proto);
  const bool holds_floats = type.dtype == DType::f32;
  std::vector<std::string_view> lists;
  for (Message fields(proto); holds_floats && lists.size() < 2 && fields.next();) {
    if (fields.is(tensor::float_data)) lists.push_back(fields.is_packed() ? fields.bytes() : "");
  }
  if (lists.size() == 1 && !lists[0].empty()) return read_raw(type, lists[0]);
  decode_number_lists(type, proto);
  const Constant message = read_raw({DType::u8, {std::ssize(proto)}}, proto);
  return {type, [type, message] {
            const Tensor bytes = message.load();
            return decode_number_lists(type,
                                       {reinterpret_cast<const char*>(bytes.bytes()), bytes.byte_size()});
          }};
}

Constant TensorReader::read_external(const Header& header) {
  const std::map<std::string, std::string>& keys = header.external;
  if (!keys.contains("location")) fail("its external data has no location");
  return with_context(text("external data \"{}\"", keys.at("location")), [&] {
    const std::shared_ptr<const SourceFile> file = open_external(keys.at("location"));
    const std::size_t offset = keys.contains("offset") ? parse_count(keys.at("offset")) : 0;
    const std::size_t length = keys.contains("length")
                                   ? parse_count(keys.at("length"))
                                   : byte_size(header.type.dtype, element_count(header.type.shape));
    const std::size_t size = file->size();
    if (offset > size || length > size - offset) {
      fail("the file is too short: it has {} bytes, and {} are needed from offset {}", size, length, offset);
    }
    return stored_constant({header.type, file, offset, file_}, length);
  });
}

// In Hugging Face's cache the model and its data are both links into one other folder, so the folder that the
// model's own link leads to counts as its folder too.
std::shared_ptr<const SourceFile> TensorReader::open_external(const std::string& location) {
  if (const auto found = external_files_.find(location); found != external_files_.end()) return found->second;
  const fs::path folder = fs::canonical(fs::absolute(path_).parent_path());
  std::error_code error;
  const fs::path target = fs::weakly_canonical(folder / location, error);
  if (error) fail("cannot open: {}", error.message());
  if (!is_inside((folder / location).lexically_normal(), folder) ||
      !(is_inside(target, folder) || is_inside(target, fs::canonical(path_).parent_path()))) {
    fail("it lies outside the model's folder");
  }
  auto file = std::make_shared<const SourceFile>(target);
  read_file(target, 0);  // which refuses a Git LFS pointer
  return external_files_[location] = std::move(file);
}

}  // namespace bitwright::onnx
