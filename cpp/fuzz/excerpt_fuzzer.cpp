// What a shard gives out, into a client: a learner's arrays, items that it returns, an archive and
// a table's steps. Each is taken or refused, within its own bytes.

#include <numeric>

#include "fuzz/samples.hpp"
#include "store/batch_chain.hpp"
#include "store/early_fill.hpp"
#include "store/narrow_excerpt.hpp"
#include "store/step_merge.hpp"

namespace replaymesh::fuzz {

namespace {

void fill(Table& table, const std::shared_ptr<Layout>& layout, Choices& choices) {
  WriteQueue queue(layout, kStreams, SIZE_MAX, 0);
  const PackedBatch written = write_batch(*layout, queue, choices);
  table.insert(written.batch.bytes(), {.provenance = written.provenance.bytes()});
}

void give_back(const std::shared_ptr<Layout>& layout, Choices& choices) {
  Table table(layout, {.max_times_sampled = 1}, std::make_shared<IdCounter>(), 0);
  fill(table, layout, choices);
  const std::vector<Slot> slots = table.by_age({});
  const auto whole = table.excerpt(slots, all_columns(*layout), SIZE_MAX, ExcerptForm::kWhole);
  const std::vector<u8> excerpt = corrupt(whole->bytes(), choices);
  const std::vector<u8> sidecar = corrupt(bytes_of(table.describe(slots)), choices);
  const GivenBack given =
      batch_from_excerpt(*layout, excerpt, Packed<DrawnItem>(sidecar), choices.ConsumeBool(), 1);
  table.insert(given.used_up.batch.bytes(),
               {.closes = true, .provenance = given.used_up.provenance.bytes()});
}

void read_pieces(const std::shared_ptr<Layout>& layout, Choices& choices) {
  Table table(layout, {}, std::make_shared<IdCounter>(), 0);
  fill(table, layout, choices);
  BatchChain chain(layout);
  StepMerge merge(layout, 1);
  const Layout of_steps = as_written(*layout);
  const bool links = choices.ConsumeBool();
  for (std::vector<StreamRange> rest{kAllStreams}; !rest.empty();) {
    Export piece =
        table.exporter().streams(Packed<StreamRange>(bytes_of(rest)), {}, {.max_items = 2});
    rest = std::move(piece.rest);
    const std::vector<u8> batch = corrupt(piece.batch.bytes(), choices);
    const std::vector<u8> provenance = corrupt(piece.provenance.bytes(), choices);
    if (links) {
      chain.link(batch, provenance);
      continue;
    }
    merge.feed(0, batch, provenance);
    merge.gather(SIZE_MAX, SIZE_MAX);
    assemble(of_steps, merge.take(all_columns(of_steps)).excerpt.bytes());
  }
}

void read_excerpt(const std::shared_ptr<Layout>& layout, Choices& choices) {
  const std::vector<u32> columns = choose_columns(*layout, choices);
  const Narrowing narrowing(*layout, columns);
  const Layout narrow_layout = narrowing.narrow_layout();
  const auto assemble_as = [&](ExcerptForm form, Bytes bytes) {
    return form == ExcerptForm::kNarrow
               ? assemble(narrow_layout, read_narrowed(narrowing, bytes), columns)
               : assemble(*layout, ExcerptReader(*layout, bytes), columns);
  };
  const auto sent_as = choices.PickValueInArray({ExcerptForm::kWide, ExcerptForm::kNarrow});
  const auto read_as = choices.PickValueInArray({sent_as, ExcerptForm::kNarrow});

  std::vector<u8> excerpt;
  if (choices.ConsumeBool()) {
    excerpt = choices.ConsumeRemainingBytes<u8>();
  } else {
    Table table(layout, {}, std::make_shared<IdCounter>(), 0);
    fill(table, layout, choices);
    const auto valid = table.excerpt(table.by_age({}), columns, SIZE_MAX, sent_as);
    const auto wide = table.excerpt(table.by_age({}), all_columns(*layout), SIZE_MAX);
    expect(assemble_as(read_as, valid->bytes()) == assemble_as(ExcerptForm::kWide, wide->bytes()),
           "every form gives the same arrays");
    excerpt = corrupt(corrupt(valid->bytes(), choices), choices);
  }
  try {
    assemble_as(read_as, excerpt);
  } catch (const Malformed&) {
    // A refusal is a right answer.
  }
}

// As the last items of a batch that has one more.
void fill_early(const std::shared_ptr<Layout>& layout, Choices& choices) {
  Table table(layout, {}, std::make_shared<IdCounter>(), 0);
  fill(table, layout, choices);
  const std::vector<u32> columns = all_columns(*layout);
  const auto valid = table.excerpt(table.by_age({}), columns, SIZE_MAX);
  const std::vector<u8> excerpt = corrupt(valid->bytes(), choices);
  const auto expected = assemble(*layout, ExcerptReader(*layout, valid->bytes()), columns);

  EarlyFill early(*layout, columns, table.size() + 1);
  std::vector<u32> places(table.size()), others = columns;
  std::iota(places.begin(), places.end(), 1);
  std::map<u32, std::vector<u8>> arrays;
  std::vector<ColumnOutput> outputs;
  for (u32 column : early.columns()) {
    arrays[column].resize(early.count() * bytes_per_item(*layout, column));
    outputs.push_back({column, arrays[column].data(), nullptr});
    std::erase(others, column);
  }
  const auto rest = early.take(excerpt, Packed<u32>(bytes_of(places)), outputs);
  if (!rest) return;
  const auto found = assemble(*layout, ExcerptReader(*layout, rest->bytes()), others);
  if (!same_bytes(excerpt, valid->bytes())) return;
  for (const auto& [column, array] : arrays) {
    const Bytes filled = Bytes(array).subspan(bytes_per_item(*layout, column));
    expect(same_bytes(filled, expected[column]), "an early column is that of the whole batch");
  }
  for (size_t index = 0; index < others.size(); ++index) {
    expect(found[index] == expected[others[index]], "the rest gives the other columns");
  }
}

void run(Choices choices) {
  const auto layout = choose_layout(choices);
  if (choices.ConsumeBool()) return read_excerpt(layout, choices);
  try {
    choices.PickValueInArray({give_back, read_pieces, fill_early})(layout, choices);
  } catch (const Malformed&) {
    // A refusal is a right answer.
  }
}

}  // namespace

}  // namespace replaymesh::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  replaymesh::fuzz::run({data, size});
  return 0;
}
