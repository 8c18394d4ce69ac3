// A shard's reply into a learner's arrays. It is assembled or refused, within its own bytes.

#include "fuzz/samples.hpp"
#include "store/narrow_excerpt.hpp"

namespace replaymesh::fuzz {

namespace {

void run(Choices choices) {
  const auto layout = choose_layout(choices);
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
    WriteQueue queue(layout, kStreams, SIZE_MAX, 0);
    table.insert(write_batch(*layout, queue, choices).batch.bytes(), {});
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

}  // namespace

}  // namespace replaymesh::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  replaymesh::fuzz::run({data, size});
  return 0;
}
