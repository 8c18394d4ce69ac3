// A shard's reply into a learner's arrays. It is assembled or refused, within its own bytes.

#include "fuzz/samples.hpp"

namespace replaymesh::fuzz {

namespace {

void run(Choices choices) {
  const auto layout = choose_layout(choices);
  std::vector<u8> excerpt;
  if (choices.ConsumeBool()) {
    excerpt = choices.ConsumeRemainingBytes<u8>();
  } else {
    Table table(layout, {}, std::make_shared<IdCounter>(), 0);
    WriteQueue queue(layout, kStreams, SIZE_MAX, 0);
    table.insert(write_batch(*layout, queue, choices).batch.bytes(), {});
    const auto valid = table.excerpt(table.by_age({}), all_columns(*layout), SIZE_MAX);
    excerpt = corrupt(corrupt(valid->bytes(), choices), choices);
  }
  try {
    assemble(*layout, excerpt);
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
