// Data on disk: telling what a file or folder holds, and listing it in order.
#include <algorithm>

#include "base/error.h"
#include "base/letter_case.h"
#include "io/data_source.h"
#include "io/image.h"
#include "io/onnx.h"

namespace bitwright {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

bool has_extension(const fs::path& path, std::initializer_list<std::string_view> extensions) {
  return std::ranges::count(extensions, lower_case(path.extension().string())) > 0;
}

bool is_image_file(const fs::path& path) {
  return has_extension(path, {".jpg", ".jpeg", ".jpe", ".jfif", ".png"});
}

bool is_unsupported_image(const fs::path& path) {
  return has_extension(path, {".avif", ".bmp", ".gif", ".heic", ".heif", ".jp2", ".jxl", ".pgm", ".ppm",
                              ".tif", ".tiff", ".webp"});
}

bool is_array_file(const fs::path& path) {
  return has_extension(path, {".npz", ".npy", ".safetensors"}) && !fs::is_directory(path);
}

bool is_test_set(const fs::path& path) {
  return path.filename().string().starts_with("test_data_set_") && fs::is_directory(path);
}

bool may_hold_samples(const fs::path& path) {
  const std::string stem = lower_case(path.stem().string());
  if (stem == "label" || stem == "labels" || stem == "target" || stem == "targets") return false;
  return !has_extension(path, {".npy"}) || !(stem.ends_with("_label") || stem.ends_with("_labels"));
}

std::string name_some(const Paths& files) {
  const std::string first = files[0].string();
  return files.size() == 1 ? first : text("{} and {} more", first, files.size() - 1);
}

/// A folder's entries in name order, without what file managers and archivers leave behind.
Paths list(const fs::path& folder) {
  Paths entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with('.') && name != "__MACOSX") entries.push_back(entry.path());
  }
  std::ranges::sort(entries);
  return entries;
}

Paths only(Paths paths, bool (*wanted)(const fs::path&)) {
  std::erase_if(paths, [&](const fs::path& path) { return !wanted(path); });
  return paths;
}

/// Links are followed. `parents` holds the folders above this one, so that a link to one of them ends there.
void find_files(const fs::path& folder, Paths parents, Paths& files) {
  if (std::ranges::count(parents, fs::canonical(folder)) > 0) return;
  parents.push_back(fs::canonical(folder));
  for (const fs::path& entry : list(folder)) {
    if (fs::is_directory(entry)) {
      find_files(entry, parents, files);
    } else {
      files.push_back(entry);
    }
  }
}

ArraySet open_arrays(const fs::path& path) {
  return with_context(path.string(), [&] {
    return has_extension(path, {".safetensors"}) ? open_safetensors(path) : open_numpy(path);
  });
}

class ArrayFiles final : public Data::Source {
 public:
  explicit ArrayFiles(Paths files) : files_(std::move(files)) {}

  void for_each(const std::vector<ValueInfo>& inputs, Visit visit) override {
    if (const ArraySet arrays = one_file_for_each_input(inputs); !arrays.empty()) {
      visit(arrays, files_[0].parent_path().string());
      return;
    }
    const Paths samples = only(files_, may_hold_samples);
    for (const fs::path& file : samples.empty() ? files_ : samples) {
      if (!visit(open_arrays(file), file.string())) return;
    }
  }

  Paths files() const override { return files_; }

 private:
  /// A folder such as input_ids.npy, attention_mask.npy and labels.npy is one set of arrays.
  ArraySet one_file_for_each_input(const std::vector<ValueInfo>& inputs) const {
    if (inputs.size() < 2) return {};
    ArraySet arrays;
    for (const ValueInfo& input : inputs) {
      const auto file = std::ranges::find(files_, fs::path(input.name + ".npy"),
                                          [](const fs::path& path) { return path.filename(); });
      if (file == files_.end()) return {};
      arrays[input.name] = open_arrays(*file)[kUnnamedArray];
      if (!arrays[input.name]) return {};
    }
    return arrays;
  }

  Paths files_;
};

class TestSets final : public Data::Source {
 public:
  explicit TestSets(Paths folders) : folders_(std::move(folders)) {
    // Shorter names first puts test_data_set_10 after test_data_set_9.
    std::ranges::stable_sort(folders_, {}, [](const fs::path& folder) { return folder.native().size(); });
  }

  void for_each(const std::vector<ValueInfo>& inputs, Visit visit) override {
    for (const fs::path& folder : folders_) {
      if (!visit(arrays_of(read(folder, inputs)), folder.string())) return;
    }
  }

  Paths files() const override {
    Paths all;
    for (const fs::path& folder : folders_) std::ranges::copy(input_files(folder), std::back_inserter(all));
    return all;
  }

  static Paths input_files(const fs::path& folder) {
    Paths inputs;
    for (std::error_code absent;;) {
      fs::path file = folder / text("input_{}.pb", inputs.size());
      if (!fs::exists(file, absent)) return inputs;
      inputs.push_back(std::move(file));
    }
  }

 private:
  /// A tensor goes to the input whose name it holds, or else to the input at its position.
  static TensorMap read(const fs::path& folder, const std::vector<ValueInfo>& inputs) {
    TensorMap tensors;
    const Paths stored = input_files(folder);
    for (std::size_t i = 0; i < stored.size(); ++i) {
      const fs::path& file = stored[i];
      auto [name, tensor] = with_context(file.string(), [&] { return read_onnx_tensor(file); });
      if (std::ranges::count(inputs, name, &ValueInfo::name) == 0 && i < inputs.size()) name = inputs[i].name;
      tensors[name] = std::move(tensor);
    }
    return tensors;
  }

  Paths folders_;
};

class ImageFiles final : public Data::Source {
 public:
  ImageFiles(fs::path root, Paths files, ImageOptions options)
      : root_(std::move(root)), files_(std::move(files)), options_(std::move(options)) {}

  void for_each(const std::vector<ValueInfo>& inputs, Visit visit) override {
    const ImageInput input = fit(inputs);
    for (Index first = 0; first < std::ssize(files_); first += input.batch_size()) {
      const auto files = std::span(files_).subspan(first, input.batch_size());
      if (!visit(arrays_of({{input.name(), input.load(files)}}), files[0].string())) return;
    }
  }

  std::optional<Index> known_count(const std::vector<ValueInfo>& inputs) const override {
    return std::ssize(files_) / fit(inputs).batch_size();
  }

  Paths files() const override { return files_; }

 private:
  ImageInput fit(const std::vector<ValueInfo>& inputs) const {
    return with_context(root_.string(), [&] {
      ImageInput input(inputs, options_);
      if (std::ssize(files_) % input.batch_size() != 0) {
        fail("the model takes {} images at a time, and {} is not a multiple of that", input.batch_size(),
             files_.size());
      }
      return input;
    });
  }

  fs::path root_;
  Paths files_;
  ImageOptions options_;
};

/// Of arrays and images, the fewer are strays, as a plot among batches is. So are images that the model
/// cannot take.
class DataFolder final : public Data::Source {
 public:
  DataFolder(const fs::path& path, const Paths& entries, const ImageOptions& options) {
    Paths all;
    find_files(path, {}, all);
    unsupported_ = only(all, is_unsupported_image);
    const Paths images = only(all, is_image_file);
    const Paths arrays = only(entries, is_array_file);
    samples_ = only(arrays, may_hold_samples);
    if (!arrays.empty()) arrays_ = std::make_unique<ArrayFiles>(arrays);
    if (images.size() > samples_.size()) images_ = std::make_unique<ImageFiles>(path, images, options);
    if (arrays_ || images_) return;
    fail(
        "{}: the folder has no .npz, .npy, .safetensors, JPEG or PNG files, and no test_data_set_* folders{}",
        path.string(), unsupported_.empty() ? "" : text("; convert {} to PNG", name_some(unsupported_)));
  }

  void for_each(const std::vector<ValueInfo>& inputs, Visit visit) override {
    chosen(inputs).for_each(inputs, visit);
  }

  std::optional<Index> known_count(const std::vector<ValueInfo>& inputs) const override {
    return chosen(inputs).known_count(inputs);
  }

  Paths files() const override {
    Paths all = arrays_ ? arrays_->files() : Paths();
    if (images_) std::ranges::copy(images_->files(), std::back_inserter(all));
    return all;
  }

  std::vector<std::string> warnings(const std::vector<ValueInfo>& inputs) const override {
    std::vector<std::string> lines;
    const bool reads_images = &chosen(inputs) == images_.get();
    if (!unsupported_.empty() && (reads_images || unsupported_.size() > samples_.size()))
      lines.push_back(text("skipped {}: only JPEG and PNG images are read", name_some(unsupported_)));
    if (reads_images && !samples_.empty())
      lines.push_back(text("skipped {}: the folder has more images than arrays", name_some(samples_)));
    return lines;
  }

 private:
  Source& chosen(const std::vector<ValueInfo>& inputs) const {
    return images_ && (samples_.empty() || std::ranges::any_of(inputs, takes_images)) ? *images_ : *arrays_;
  }

  std::unique_ptr<Source> arrays_;  // either may be null
  std::unique_ptr<Source> images_;
  Paths samples_;  // the arrays that are not labels
  Paths unsupported_;
};

std::shared_ptr<Data::Source> open_source(const fs::path& path, const ImageOptions& options) {
  if (!fs::exists(path)) fail("{}: there is no such file or folder", path.string());
  if (!fs::is_directory(path)) {
    if (is_image_file(path)) return std::make_shared<ImageFiles>(path, Paths{path}, options);
    return std::make_shared<ArrayFiles>(Paths{path});
  }
  if (!TestSets::input_files(path).empty()) return std::make_shared<TestSets>(Paths{path});
  const Paths entries = list(path);
  if (Paths sets = only(entries, is_test_set); !sets.empty())
    return std::make_shared<TestSets>(std::move(sets));
  return std::make_shared<DataFolder>(path, entries, options);
}

}  // namespace

Data Data::from_path(const fs::path& path, const ImageOptions& images) {
  try {
    return Data(open_source(path, images));
  } catch (const fs::filesystem_error& error) {
    fail("{}: cannot read: {}", error.path1().string(), error.code().message());
  }
}

}  // namespace bitwright
