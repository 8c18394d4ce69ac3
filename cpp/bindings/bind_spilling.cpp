// Lean write batches, the stubs in a table, and reading values back without the GIL.

#include "bindings/excerpts.hpp"
#include "bindings/file_reads.hpp"

namespace replaymesh::bindings {

namespace {

std::vector<int> read_ranges(const std::vector<std::string>& paths, py::handle packed,
                             const py::buffer& into, bool bypasses_cache) {
  constexpr size_t kMaxOpenFiles = 64;
  constexpr u64 kMaxAskedBytes = 8 << 20;
  const py::buffer_info out = into.request(/*writable=*/true);
  const Borrowed bytes(packed);
  const auto given = bytes.as<FileRange>();
  const auto room = static_cast<u64>(out.size * out.itemsize);
  const ReleaseGilFor reading(ReleaseGilFor::kAnyWait);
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
    const auto group = std::span(ranges).subspan(begin, end - begin);
    u8* const to = static_cast<u8*>(out.ptr);
    if (!bypasses_cache || !read_directly(paths, group, to)) read_cached(paths, group, to, errors);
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
    return to_bytes(values_in_file(table.blocks(), file));
  });
  module.def("spilled_by_file",
             [](const Table& table) { return table.blocks().spilled_by_file(); });
  module.def("ids_needing", &ids_needing);
  module.def("read_ranges", &read_ranges);
}

}  // namespace replaymesh::bindings
