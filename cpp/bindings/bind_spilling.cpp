// Lean write batches, the stubs in a table, and reading values back without the GIL.

#include <fcntl.h>
#include <unistd.h>

#include "bindings/excerpts.hpp"

namespace replaymesh::bindings {

namespace {

// `size` bytes from `offset` of the file at `paths[path]` belong at `at`.
struct FileRange {
  u64 at;
  u64 size;
  u64 path;
  u64 offset;
};

class OpenFile {
 public:
  explicit OpenFile(const std::string& path)
      : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)), error_(descriptor_ < 0 ? errno : 0) {
#ifdef POSIX_FADV_RANDOM
    if (!error_) posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
#endif
  }
  OpenFile(const OpenFile&) = delete;
  ~OpenFile() {
    if (!error_) close(descriptor_);
  }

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

// All reads of a group are asked for before the first is waited for, so the disk has a deep queue.
void read_group(const std::vector<std::string>& paths, std::span<const FileRange> ranges, u8* out,
                std::vector<int>& errors) {
  constexpr u64 kPageBytes = 4096;
  std::map<u64, OpenFile> files;
  for (size_t index = 0; index < ranges.size();) {
    const FileRange& first = ranges[index];
    u64 end = first.offset;
    for (; index < ranges.size() && ranges[index].path == first.path &&
           ranges[index].offset <= end + kPageBytes;
         ++index) {
      end = std::max(end, ranges[index].offset + ranges[index].size);
    }
    const OpenFile& file = files.try_emplace(first.path, paths[first.path]).first->second;
    file.ask_for(first.offset, end - first.offset);
  }
  for (const auto& [at, size, path, offset] : ranges) {
    if (const int error = files.at(path).read(offset, {out + at, size})) errors[path] = error;
  }
}

std::vector<int> read_ranges(const std::vector<std::string>& paths, py::handle packed,
                             const py::buffer& into) {
  constexpr size_t kMaxOpenFiles = 64;
  constexpr u64 kMaxAskedBytes = 8 << 20;
  const py::buffer_info out = into.request(/*writable=*/true);
  const Borrowed bytes(packed);
  const auto given = bytes.as<FileRange>();
  const auto room = static_cast<u64>(out.size * out.itemsize);
  const py::gil_scoped_release reading;
  std::vector<FileRange> ranges;
  for (size_t index = 0; index < given.size(); ++index) {
    const FileRange& range = ranges.emplace_back(given[index]);
    require_format(range.path < paths.size() && range.size <= room && range.at <= room - range.size,
                   "a value is outside its message");
  }
  std::ranges::sort(ranges, {},
                    [](const FileRange& each) { return std::pair(each.path, each.offset); });
  std::vector<int> errors(paths.size());
  for (size_t begin = 0, end = 0; begin < ranges.size(); begin = end) {
    for (u64 asked = 0; end < ranges.size() && asked < kMaxAskedBytes &&
                        ranges[end].path < ranges[begin].path + kMaxOpenFiles;) {
      asked += ranges[end++].size;
    }
    read_group(paths, std::span(ranges).subspan(begin, end - begin), static_cast<u8*>(out.ptr),
               errors);
  }
  return errors;
}

py::bytes ids_needing(const Table& table, const std::vector<std::pair<u64, u64>>& given) {
  std::vector<AddressRange> ranges;
  for (const auto& [begin, end] : given) ranges.push_back({begin, end});
  return to_bytes(table.ids_of(items_needing(table.layout(), table.blocks(), ranges)));
}

}  // namespace

void bind_spilling(py::module_& module) {
  py::class_<HoleList>(module, "Holes").def(py::init()).def("take", [](HoleList& self) {
    return to_bytes(std::exchange(self.holes, {}));
  });
  module.def("large_values", [](const Layout& layout, py::handle batch) {
    return to_bytes(large_values(layout, Borrowed(batch).bytes()));
  });
  module.def("make_lean", [](const Layout& layout, py::handle batch, py::handle values) {
    return to_memoryview(make_lean(layout, Borrowed(batch).bytes(), Borrowed(values).as<Hole>()));
  });
  module.def("values_near",
             [](const Table& table, const Layout& plain, py::handle batch, py::handle provenance) {
               const Borrowed bytes(batch);
               const WriteBatch parsed(plain, bytes.bytes(), Borrowed(provenance).bytes());
               return to_bytes(values_near(table.layout(), table.blocks(), parsed));
             });
  module.def("values_in_file", [](const Table& table, u32 file) {
    return to_bytes(values_in_file(table.layout(), table.blocks(), file));
  });
  module.def("spilled_by_file",
             [](const Table& table) { return table.blocks().spilled_by_file(); });
  module.def("ids_needing", &ids_needing);
  module.def("read_ranges", &read_ranges);
}

}  // namespace replaymesh::bindings
