// If there is old data to replace, neither rename can come first: one model would read the other's weights.
// So the new data first gets a spare name, and a copy of the new model that uses that name takes the old
// model's place. Then nothing reads the old data, and both files can be replaced.
#include "io/staged_model.h"

#include "io/onnx_fields.h"

#include <protozero/pbf_writer.hpp>

#include "base/error.h"
#include "base/file.h"

namespace bitwright {
namespace {

namespace fs = std::filesystem;

constexpr int kSpareNames = 10;

// As long as the data's own name, so that one can be put for the other without encoding the model again.
fs::path spare_data_path(const fs::path& model, int number) {
  return text("{}.~bw{}", model.string(), number);
}

// After a kill, the model that is in place may be using one.
int unused_spare_number(const fs::path& model) {
  std::error_code absent;
  for (int number = 0; number < kSpareNames; ++number) {
    if (!fs::exists(spare_data_path(model, number), absent)) return number;
  }
  fail("interrupted writes have left {} and others like it; remove them with the model, or name another file",
       spare_data_path(model, 0).string());
}

std::string location_entry(const fs::path& data) {
  std::string bytes;
  protozero::pbf_writer writer(bytes);
  writer.add_string(onnx::entry::key, "location");
  writer.add_string(onnx::entry::value, data.filename().string());
  return bytes;
}

std::string with_data_renamed(std::string model, const fs::path& data, const fs::path& renamed) {
  const std::string before = location_entry(data);
  const std::string after = location_entry(renamed);
  for (std::size_t at = model.find(before); at != std::string::npos; at = model.find(before, at + 1))
    model.replace(at, before.size(), after);
  return model;
}

void commit_under_spare_name(const StagingFolder& staging) {
  const int number = unused_spare_number(staging.destination());
  const fs::path data = external_data_path(staging.file());
  const fs::path spare = spare_data_path(staging.file(), number);
  std::error_code error;
  fs::create_hard_link(data, spare, error);
  if (error) fs::copy_file(data, spare, error);  // FAT and some network drives have no links
  if (error) fail("cannot write: {}", error.message());
  const fs::path copy = staging.file().string() + "~";
  OutputFile(copy).write(with_data_renamed(read_file(staging.file()), data, spare));
  staging.flush();
  move_into_place(spare, spare_data_path(staging.destination(), number));
  move_into_place(copy, staging.destination());
}

}  // namespace

fs::path external_data_path(const fs::path& model) { return model.string() + ".data"; }

void commit_model(const StagingFolder& staging) {
  const fs::path data = external_data_path(staging.file());
  const fs::path old_data = external_data_path(staging.destination());
  std::error_code absent;
  if (fs::exists(data, absent)) {
    staging.flush();
    if (fs::exists(old_data, absent)) commit_under_spare_name(staging);
    move_into_place(data, old_data);
  }
  staging.commit();
  for (int number = 0; number < kSpareNames; ++number)
    fs::remove(spare_data_path(staging.destination(), number), absent);
}

}  // namespace bitwright
