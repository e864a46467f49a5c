// An .npz file is a zip archive of .npy files.
#include <minizip/unzip.h>
#include <minizip/zip.h>

#include <algorithm>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <system_error>

#include "base/error.h"
#include "base/file.h"
#include "base/input_limits.h"
#include "base/staging.h"
#include "bitwright/data.h"
#include "io/convert.h"
#include "io/npy.h"

namespace bitwright {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSuffix = ".npy";
constexpr std::size_t kMostBytesAtOnce = 1 << 30;  // minizip counts in 32 bits

void check_read(bool succeeded) {
  if (!succeeded) fail("the .npz archive is truncated or damaged");
}

std::shared_ptr<void> open_archive(const fs::path& path) {
  unzFile archive = unzOpen64(path.c_str());
  check_read(archive != nullptr);
  return {archive, unzClose};
}

/// Each member has a handle of its own, so that several can be read in step.
ArrayStream open_member(const fs::path& path, const unz64_file_pos& position, const unz_file_info64& info) {
  const std::uint64_t size = info.uncompressed_size;
  if (size > kMostFreelyUnpackedBytes) {
    const std::uint64_t packed =
        std::clamp<std::uint64_t>(info.compressed_size, 1, SourceFile(path).size() + 1);
    require_within_limit(size / packed, kMostUnpackingRatio,
                         "the ratio of its unpacked size to its packed size");
  }
  const std::shared_ptr<void> archive = open_archive(path);
  check_read(unzGoToFilePos64(archive.get(), &position) == UNZ_OK &&
             unzOpenCurrentFile(archive.get()) == UNZ_OK);
  const auto read = [archive](std::span<std::byte> bytes) {
    while (!bytes.empty()) {
      const int count =
          unzReadCurrentFile(archive.get(), bytes.data(), std::min(bytes.size(), kMostBytesAtOnce));
      check_read(count > 0);
      bytes = bytes.subspan(count);
    }
    // Closing a member compares its checksum.
    if (unzeof(archive.get()) == 1) check_read(unzCloseCurrentFile(archive.get()) == UNZ_OK);
  };
  return read_npy(read, size);
}

ArraySet open_npz(const fs::path& path) {
  const std::shared_ptr<void> archive = open_archive(path);
  ArraySet arrays;
  int status = unzGoToFirstFile(archive.get());
  for (Index members = 1; status == UNZ_OK; status = unzGoToNextFile(archive.get()), ++members) {
    require_within_limit(members, kMostArchiveMembers, "the number of members");
    unz_file_info64 info{};
    check_read(unzGetCurrentFileInfo64(archive.get(), &info, nullptr, 0, nullptr, 0, nullptr, 0) == UNZ_OK);
    std::string name(info.size_filename, '\0');
    check_read(unzGetCurrentFileInfo64(archive.get(), nullptr, name.data(), name.size(), nullptr, 0, nullptr,
                                       0) == UNZ_OK);
    unz64_file_pos position{};
    check_read(unzGetFilePos64(archive.get(), &position) == UNZ_OK);
    if (name.ends_with('/') || name.starts_with("__MACOSX/")) continue;
    if (name.ends_with(kSuffix)) name.resize(name.size() - kSuffix.size());  // NumPy does not require it
    arrays[name] = [=] { return open_member(path, position, info); };
  }
  check_read(status == UNZ_END_OF_LIST_OF_FILE);
  return arrays;
}

void check_write(bool succeeded) {
  if (!succeeded) fail("cannot write: {}", std::generic_category().message(errno));
}

void write_bytes(zipFile archive, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::size_t count = std::min(bytes.size(), kMostBytesAtOnce);
    check_write(zipWriteInFileInZip(archive, bytes.data(), count) == ZIP_OK);
    bytes = bytes.subspan(count);
  }
}

bool is_utf8(const std::string& name) {
  constexpr auto kDropInvalid = nlohmann::json::error_handler_t::ignore;
  return nlohmann::json::parse(nlohmann::json(name).dump(-1, ' ', false, kDropInvalid)) == name;
}

void write_member(zipFile archive, const std::string& name, const Tensor& tensor) {
  constexpr int kStored = 0;
  constexpr unsigned kUtf8Names = 1U << 11;
  const unsigned flags = is_utf8(name) ? kUtf8Names : 0;  // a false claim makes NumPy refuse the whole file
  constexpr int kZip64 = 1;
  const zip_fileinfo info{.tmz_date = {.tm_mday = 1, .tm_year = 1980}};  // equal arrays give equal files
  check_write(zipOpenNewFileInZip4_64(archive, (name + std::string(kSuffix)).c_str(), &info, nullptr, 0,
                                      nullptr, 0, nullptr, kStored, 0, 0, 0, 0, 0, nullptr, 0, 0, flags,
                                      kZip64) == ZIP_OK);
  const std::string header = npy_header(type_of(tensor));
  write_bytes(archive, std::as_bytes(std::span(header)));
  write_bytes(archive, {tensor.bytes(), tensor.byte_size()});
  check_write(zipCloseFileInZip(archive) == ZIP_OK);
}

void write_npz(const fs::path& path, const TensorMap& arrays) {
  const auto close = [](zipFile archive) { return zipClose(archive, nullptr); };
  std::unique_ptr<void, decltype(close)> archive(zipOpen64(path.c_str(), APPEND_STATUS_CREATE));
  check_write(archive != nullptr);
  for (const auto& [name, tensor] : arrays) {
    write_member(archive.get(), name, convert_values(tensor, numpy_storage(tensor.dtype())));
  }
  check_write(close(archive.release()) == ZIP_OK);
}

}  // namespace

ArraySet open_numpy(const fs::path& path) {
  const std::string contents = read_file(path, kNpyMagic.size());
  if (contents.starts_with("PK\5\6")) return {};  // an archive with no members
  if (contents.starts_with("PK")) return open_npz(path);
  if (!contents.starts_with(kNpyMagic)) fail("this is not an .npz, .npy, .safetensors, JPEG or PNG file");
  return {
      {kUnnamedArray, [path, size = SourceFile(path).size()] { return read_npy(stream_file(path), size); }}};
}

void save_npz(const fs::path& path, const TensorMap& arrays) {
  with_context(path.string(), [&] {
    const StagingFolder staging(path);
    write_npz(staging.file(), arrays);
    staging.commit();
  });
}

}  // namespace bitwright
