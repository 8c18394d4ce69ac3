// A peer's write batches, and a log's lean ones, into a table that spills. What is refused changes
// nothing. What a peer got in can be assembled, from values that the table still lists.

#include <map>

#include "fuzz/samples.hpp"

namespace replaymesh::fuzz {

namespace {

// Each write's values are in a file of their own.
using Files = std::vector<std::vector<u8>>;

ByteBuffer spill(const Table& table, const Layout& plain, Bytes batch, Bytes provenance,
                 Files& files) {
  Holes values = large_values(plain, batch);
  values_near(table.layout(), table.blocks(), WriteBatch(plain, batch, provenance));
  std::vector<u8>& file = files.emplace_back();
  for (Hole& value : values) {
    value.stub = {static_cast<u32>(files.size() - 1), static_cast<u32>(file.size()), 0};
    file.insert(file.end(), &batch[value.at], &batch[value.at] + value.size);
  }
  return make_lean(plain, batch, Packed<Hole>(bytes_of(values)));
}

// By address.
std::map<u64, Hole> listed_values(const Table& table) {
  std::map<u64, Hole> listed;
  size_t bytes = 0;
  for (const auto& [file, file_bytes] : table.blocks().spilled_by_file()) {
    bytes += file_bytes;
    for (const Hole& value : values_in_file(table.blocks(), file)) {
      listed.emplace(value.stub.address(), value);
    }
  }
  expect(bytes == table.blocks().spilled_bytes(), "the files add up");
  return listed;
}

void read_back(const Table& table, const Layout& plain, const Files& files) {
  const auto listed = listed_values(table);
  Holes holes;
  ByteBuffer excerpt =
      *table.excerpt(table.by_age({}), all_columns(plain), SIZE_MAX, ExcerptForm::kWide, &holes);
  for (const auto& [at, size, stub] : holes) {
    expect(listed.contains(stub.address()), "a value that an item needs is listed");
    expect(stub.offset + size <= files.at(stub.file).size(), "a stub is within its file");
    copy_bytes(excerpt.data() + at, &files[stub.file][stub.offset], size);
  }
  assemble(plain, excerpt.bytes());
}

// A log's stubs may name any file, so this reads no value.
void log_again(const Table& table, const std::shared_ptr<Layout>& layout) {
  listed_values(table);
  items_needing(table.layout(), table.blocks(), std::vector<AddressRange>{{0, UINT64_MAX}});
  const Export lean =
      table.exporter().streams(Packed<StreamRange>(bytes_of(std::vector{kAllStreams})), {}, {});
  Table copy(layout, {.spills = true}, std::make_shared<IdCounter>(), 0);
  copy.replay_export(lean.batch.bytes(), lean.provenance.bytes(), 0, 0);
  expect(copy.size() == table.size(), "a lean export has every item");
}

void run(Choices choices) {
  const auto layout = choose_layout(choices, /*has_large_values=*/true);
  Table table(layout, {.spills = true}, std::make_shared<IdCounter>(), 0);
  table.configure({.capacity = choices.ConsumeIntegralInRange<size_t>(1, 20)});
  WriteQueue queue(layout, kStreams, SIZE_MAX, 0);
  Files files;
  const bool is_log = choices.ConsumeBool();
  for (int round = 0; round < 5 && choices.remaining_bytes() > 0; ++round) {
    const std::vector<u64> before = table.ids_of(table.by_age({}));
    const PackedBatch valid = write_batch(*layout, queue, choices);
    try {
      const std::vector<u8> provenance = corrupt(valid.provenance.bytes(), choices);
      const std::vector<u8> batch = corrupt(valid.batch.bytes(), choices);
      const ByteBuffer lean = spill(table, *layout, batch, provenance, files);
      const Insertion insertion{.lane = 1, .provenance = provenance};
      const auto taken = is_log ? table.insert(corrupt(lean.bytes(), choices), insertion)
                                : table.insert(lean.bytes(), insertion);
      if (!taken) queue.forget_blocks();
    } catch (const Malformed&) {
      expect(table.ids_of(table.by_age({})) == before, "what is refused changes nothing");
      queue.forget_blocks();
    }
    if (choices.ConsumeBool()) table.shrink_to(0, /*may_evict=*/false);
    if (!is_log) read_back(table, *layout, files);
    log_again(table, layout);
  }
}

}  // namespace

}  // namespace replaymesh::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  replaymesh::fuzz::run({data, size});
  return 0;
}
