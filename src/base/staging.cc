#include "base/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "base/error.h"

namespace bitwright {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStagingPattern = ".bitwright-XXXXXX";
constexpr std::string_view kStagingPrefix = kStagingPattern.substr(0, kStagingPattern.find('X'));
// The two entries of a staging folder. The lock is made first and removed last.
constexpr const char* kStagingLock = "lock";
constexpr const char* kStagedFiles = "new";

[[noreturn]] void fail_to_write(int code) { fail("cannot write: {}", std::generic_category().message(code)); }

fs::path folder_of(const fs::path& file) { return file.has_parent_path() ? file.parent_path() : "."; }

// Returns 0, or the error's code.
int flush_to_disk(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return errno;
  const int code = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  return code;
}

// Closes `lock` before the last step, since NFS keeps a name for a file that is still open.
void remove_staging_folder(const fs::path& folder, int lock) {
  std::error_code ignored;
  fs::remove_all(folder / kStagedFiles, ignored);
  unlink((folder / kStagingLock).c_str());
  close(lock);
  rmdir(folder.c_str());
}

void remove_if_abandoned(const fs::path& folder) {
  struct stat status{};
  if (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid()) return;
  const int lock = open((folder / kStagingLock).c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW);
  if (lock < 0) {
    rmdir(folder.c_str());  // only if it is empty
  } else if (flock(lock, LOCK_EX | LOCK_NB) == 0) {
    remove_staging_folder(folder, lock);
  } else {
    close(lock);
  }
}

void remove_abandoned_folders(const fs::path& parent) {
  std::error_code unreadable;
  for (fs::directory_iterator entry(parent, unreadable); entry != fs::directory_iterator();
       entry.increment(unreadable)) {
    const std::string name = entry->path().filename().string();
    if (name.starts_with(kStagingPrefix) && name.size() == kStagingPattern.size())
      remove_if_abandoned(entry->path());
  }
}

}  // namespace

StagingFolder::StagingFolder(const fs::path& destination) : destination_(destination) {
  std::error_code ignored;
  const fs::file_status status = fs::status(destination, ignored);
  if (!destination.has_filename() || fs::is_directory(status)) fail("this is a folder; name a file to write");
  if (fs::exists(status) && !fs::is_regular_file(status)) fail("this is not a regular file");
  remove_abandoned_folders(folder_of(destination));
  while (!try_to_make()) {
  }
}

// Until it is locked, another process may take the folder for an abandoned one and remove it.
bool StagingFolder::try_to_make() {
  std::string pattern = (destination_.parent_path() / kStagingPattern).string();
  if (mkdtemp(pattern.data()) == nullptr) fail_to_write(errno);
  folder_ = pattern;
  const fs::path lock = folder_ / kStagingLock;
  lock_ = open(lock.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  // Where the file system has no locks, no folder can be locked to be removed either.
  while (lock_ >= 0 && flock(lock_, LOCK_EX) != 0 && errno == EINTR) {
  }
  if (lock_ >= 0 && access(lock.c_str(), F_OK) == 0 && mkdir((folder_ / kStagedFiles).c_str(), 0700) == 0)
    return true;
  const int code = errno;
  remove_staging_folder(folder_, lock_);
  if (code != ENOENT) fail_to_write(code);
  return false;
}

StagingFolder::~StagingFolder() { remove_staging_folder(folder_, lock_); }

fs::path StagingFolder::file() const { return folder_ / kStagedFiles / destination_.filename(); }

void StagingFolder::flush() const {
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_ / kStagedFiles, error)) {
    if (const int code = flush_to_disk(entry.path()); code != 0) fail_to_write(code);
  }
  if (error) fail_to_write(error.value());
}

void StagingFolder::commit() const {
  flush();
  move_into_place(file(), destination_);
}

void move_into_place(const fs::path& staged, const fs::path& target) {
  if (struct stat old{}; stat(target.c_str(), &old) == 0) chmod(staged.c_str(), old.st_mode & 0777);
  if (std::rename(staged.c_str(), target.c_str()) != 0) fail_to_write(errno);
  flush_to_disk(folder_of(target));  // so that renames reach the disk in order; not every folder allows it
}

OutputFile::OutputFile(const fs::path& path)
    : descriptor_(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to_write(errno);
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::write(std::span<const std::byte> bytes) {
  size_ += bytes.size();
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to_write(errno);
    if (written > 0) bytes = bytes.subspan(written);
  }
}

}  // namespace bitwright
