#include "bindings/file_reads.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <memory>

#ifdef __linux__
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#endif

namespace replaymesh::bindings {

namespace {

constexpr u64 kDiskPageBytes = 4096;

class OpenFile {
 public:
  explicit OpenFile(const std::string& path, int flags = 0)
      : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | flags)),
        error_(descriptor_ < 0 ? errno : 0) {
#ifdef POSIX_FADV_RANDOM
    if (!error_ && !flags) posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
#endif
  }
  OpenFile(const OpenFile&) = delete;
  ~OpenFile() {
    if (!error_) close(descriptor_);
  }

  // Negative if it could not be opened.
  int descriptor() const { return descriptor_; }

  // Has the disk start on it, without waiting.
  void ask_for([[maybe_unused]] u64 offset, [[maybe_unused]] u64 size) const {
#ifdef POSIX_FADV_WILLNEED
    constexpr u64 kMaxBytes = 128 << 10;  // Linux may ignore more
    for (u64 done = 0; done < size && !error_; done += kMaxBytes) {
      posix_fadvise(descriptor_, offset + done, std::min(size - done, kMaxBytes),
                    POSIX_FADV_WILLNEED);
    }
#endif
  }
  // Returns errno, or 0. What lies beyond the file's end is read as zeros.
  int read(u64 offset, std::span<u8> to) const {
    while (!error_ && !to.empty()) {
      const ssize_t count = pread(descriptor_, to.data(), to.size(), offset);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) return errno;
      if (count == 0) break;
      to = to.subspan(count);
      offset += count;
    }
    std::ranges::fill(to, 0);
    return error_;
  }

 private:
  int descriptor_;
  int error_;
};

// Ranges of one file that lie close enough together for one read.
struct Stretch {
  std::span<const FileRange> ranges;
  u64 begin;
  u64 end;
};

std::vector<Stretch> stretches_of(std::span<const FileRange> ranges) {
  std::vector<Stretch> stretches;
  for (size_t first = 0, index = 0; first < ranges.size(); first = index) {
    u64 end = ranges[first].offset;
    for (; index < ranges.size() && ranges[index].path == ranges[first].path &&
           ranges[index].offset <= end + kDiskPageBytes;
         ++index) {
      end = std::max(end, ranges[index].offset + ranges[index].size);
    }
    stretches.push_back({ranges.subspan(first, index - first), ranges[first].offset, end});
  }
  return stretches;
}

#ifdef __linux__

// One thread's queue of direct reads. They need whole pages, so they go through its own memory.
class DirectQueue {
 public:
  DirectQueue() {
    if (syscall(SYS_io_setup, kMaxReads, &context_) != 0) context_ = 0;
  }
  DirectQueue(const DirectQueue&) = delete;
  ~DirectQueue() {
    if (context_) syscall(SYS_io_destroy, context_);
  }

  bool is_usable() const { return context_ != 0; }

  // The stretch must stay in place until finish().
  bool add(int descriptor, const Stretch& stretch, u8* out) {
    for (u64 at = stretch.begin / kDiskPageBytes * kDiskPageBytes; at < stretch.end;) {
      const u64 pages = (stretch.end - at + kDiskPageBytes - 1) / kDiskPageBytes;
      const u64 size = std::min<u64>(pages * kDiskPageBytes, sizeof memory_->bytes);
      if ((count_ == kMaxReads || used_bytes_ + size > sizeof memory_->bytes) && !finish(out)) {
        return false;
      }
      iocb& read = reads_[count_++] = {};
      read.aio_data = reinterpret_cast<u64>(&stretch);
      read.aio_lio_opcode = IOCB_CMD_PREAD;
      read.aio_fildes = descriptor;
      read.aio_buf = reinterpret_cast<u64>(memory_->bytes + used_bytes_);
      read.aio_nbytes = size;
      read.aio_offset = at;
      used_bytes_ += size;
      at += size;
    }
    return true;
  }

  // Carries out the reads that have been added. None is under way afterwards.
  bool finish(u8* out) {
    iocb* pointers[kMaxReads];
    for (long index = 0; index < count_; ++index) pointers[index] = &reads_[index];
    long pending = syscall(SYS_io_submit, context_, count_, pointers);
    bool is_whole = pending == std::exchange(count_, 0);
    used_bytes_ = 0;
    while (pending > 0) {
      io_event events[kMaxReads];
      const long done = syscall(SYS_io_getevents, context_, 1, pending, events, nullptr);
      if (done < 0 && errno == EINTR) continue;
      if (done < 0) {
        syscall(SYS_io_destroy, std::exchange(context_, 0));
        return false;
      }
      for (const io_event& event : std::span(events, done)) is_whole &= deliver(event, out);
      pending -= done;
    }
    return is_whole;
  }

 private:
  static constexpr long kMaxReads = 64;
  struct alignas(kDiskPageBytes) Memory {
    u8 bytes[1 << 20];
  };

  static bool deliver(const io_event& event, u8* out) {
    const iocb& read = *reinterpret_cast<const iocb*>(event.obj);
    const Stretch& stretch = *reinterpret_cast<const Stretch*>(event.data);
    const u64 begin = read.aio_offset, end = std::min<u64>(begin + read.aio_nbytes, stretch.end);
    if (event.res < 0 || static_cast<u64>(event.res) < end - begin) return false;
    for (const FileRange& range : stretch.ranges) {
      const u64 from = std::max(begin, range.offset), to = std::min(end, range.offset + range.size);
      if (from >= to) continue;
      std::memcpy(out + range.at + (from - range.offset),
                  reinterpret_cast<const u8*>(read.aio_buf) + (from - begin), to - from);
    }
    return true;
  }

  aio_context_t context_ = 0;
  std::unique_ptr<Memory> memory_ = std::make_unique_for_overwrite<Memory>();
  iocb reads_[kMaxReads];
  long count_ = 0;
  size_t used_bytes_ = 0;
};

#endif

}  // namespace

void read_cached(const std::vector<std::string>& paths, std::span<const FileRange> ranges, u8* out,
                 std::vector<int>& errors) {
  std::map<u64, OpenFile> files;
  for (const Stretch& stretch : stretches_of(ranges)) {
    const u64 path = stretch.ranges[0].path;
    const OpenFile& file = files.try_emplace(path, paths[path]).first->second;
    file.ask_for(stretch.begin, stretch.end - stretch.begin);
  }
  for (const auto& [at, size, path, offset] : ranges) {
    if (const int error = files.at(path).read(offset, {out + at, size})) errors[path] = error;
  }
}

#ifdef __linux__

bool read_directly(const std::vector<std::string>& paths, std::span<const FileRange> ranges,
                   u8* out) {
  thread_local DirectQueue queue;
  if (!queue.is_usable()) return false;
  std::map<u64, OpenFile> files;
  for (const FileRange& range : ranges) {
    const auto file = files.try_emplace(range.path, paths[range.path], O_DIRECT).first;
    if (file->second.descriptor() < 0) return false;
  }
  const std::vector<Stretch> stretches = stretches_of(ranges);
  for (const Stretch& stretch : stretches) {
    if (!queue.add(files.at(stretch.ranges[0].path).descriptor(), stretch, out)) return false;
  }
  return queue.finish(out);
}

#else

bool read_directly(const std::vector<std::string>&, std::span<const FileRange>, u8*) {
  return false;
}

#endif

}  // namespace replaymesh::bindings
