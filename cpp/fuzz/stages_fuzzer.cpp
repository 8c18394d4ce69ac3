// Groups, updates, leases and acknowledgements into a table with stages. What is refused changes
// nothing, every item is counted at one stage, and all can be assembled and exported.

#include "fuzz/samples.hpp"
#include "tests/pipeline.hpp"

namespace replaymesh::fuzz {

namespace {

using pipeline::kStages;

std::vector<std::pair<u64, u32>> stages_by_id(const Table& table) {
  std::vector<std::pair<u64, u32>> all;
  for (Slot slot : table.by_age({})) {
    all.emplace_back(table.index().id_of(slot), table.stages().stage_of(slot));
  }
  return all;
}

// Mostly valid, or items would seldom get far.
std::vector<u8> spoil(Bytes valid, Choices& choices) {
  if (choices.ConsumeIntegral<u8>() > 170) return corrupt(valid, choices);
  return {valid.begin(), valid.end()};
}

void offer(Table& table, const std::shared_ptr<Layout>& layout, Choices& choices) {
  std::vector<u64> ids = table.ids_of(table.by_age({}));
  std::erase_if(ids, [&](u64) { return choices.ConsumeBool(); });
  const u32 stage = choices.ConsumeIntegralInRange<u32>(0, kStages);
  const u8 choice = choices.ConsumeIntegral<u8>();
  switch (choices.ConsumeIntegralInRange(0, 7)) {
    case 0: {
      const PackedBatch valid = pipeline::batch_of(layout, std::vector<u8>{choice, 1}, 1, choice);
      const std::vector<u8> provenance = spoil(valid.provenance.bytes(), choices);
      table.insert(spoil(valid.batch.bytes(), choices),
                   {.closes = choices.ConsumeBool(), .provenance = provenance});
      return;
    }
    case 1:
    case 2: {
      std::vector<u8> numbers;
      for (u32 rows : table.step_counts(Packed<u64>(bytes_of(ids)))) numbers.push_back(rows - 1);
      const auto of_stage = pipeline::layout_of(layout->rules.kind, stage + 1);
      const PackedBatch valid = pipeline::batch_of(of_stage, numbers, choice, 0);
      table.advance(*of_stage, stage, Packed<u64>(spoil(bytes_of(ids), choices)),
                    spoil(valid.batch.bytes(), choices), size_t{choice} << 12, 0, 0);
      return;
    }
    case 3: {
      const auto leases = table.grantable(Packed<u64>(bytes_of(ids)),
                                          {stage, choice % 2u, 1.0 * choice, choice % 3 > 0});
      return table.grant(Packed<Lease>(spoil(bytes_of(leases), choices)), choice % 3 > 0);
    }
    case 4:
      table.erase(Packed<u64>(bytes_of(table.expire_leases(choice, 2))));
      return;
    case 5:
      table.acknowledge(Packed<u64>(spoil(bytes_of(ids), choices)));
      return;
    case 6: {
      const auto states = table.states_of(Packed<u64>(bytes_of(ids)));
      return table.replay_acknowledgement(Packed<ItemState>(spoil(bytes_of(states), choices)));
    }
    default: {
      const Export copy = table.exporter().items(table.find(Packed<u64>(bytes_of(ids))), SIZE_MAX);
      const std::vector<u8> batch = spoil(copy.batch.bytes(), choices);
      const std::vector<u8> provenance = spoil(copy.provenance.bytes(), choices);
      if (choice % 2) return table.replay_export(batch, provenance, 0, 0);
      table.insert(batch, {.closes = true, .provenance = provenance});
    }
  }
}

void read_back(Table& table, const std::shared_ptr<Layout>& layout) {
  size_t counted = 0;
  for (u32 stage = 0; stage <= kStages; ++stage) {
    const StageCount count = table.stages().counts()[stage];
    expect(table.oldest_arrivals(stage, SIZE_MAX).size() + count.leased == count.items,
           "an item waits or is leased");
    counted += count.items;
  }
  expect(counted == table.size(), "every item is at one stage");
  assemble(*layout, table.excerpt(table.by_age({}), all_columns(*layout), SIZE_MAX)->bytes());
  Table copy(layout, {}, std::make_shared<IdCounter>(), 0);
  for (std::vector<StreamRange> rest{kAllStreams}; !rest.empty();) {
    Export piece =
        table.exporter().streams(Packed<StreamRange>(bytes_of(rest)), {}, {.max_items = 3});
    copy.insert(piece.batch.bytes(), {.closes = true, .provenance = piece.provenance.bytes()});
    rest = std::move(piece.rest);
  }
  for (u32 stage = 0; stage <= kStages; ++stage) {
    expect(copy.stages().counts()[stage].items == table.stages().counts()[stage].items,
           "an export has every item at its stage");
  }
}

void run(Choices choices) {
  const auto layout =
      pipeline::layout_of(choices.PickValueInArray({ItemKind::kEpisode, ItemKind::kStep}));
  const FixedSettings fixed{choices.PickValueInArray({Selection::kFifo, Selection::kUniform}),
                            Selection::kFifo, choices.ConsumeIntegralInRange<u32>(1, 2)};
  Table table(layout, fixed, std::make_shared<IdCounter>(), 0);
  table.record_changes();
  table.configure({.capacity = 6});
  const PackedBatch first = pipeline::batch_of(layout, std::vector<u8>{0, 1}, 1, 999);
  table.insert(first.batch.bytes(), {.provenance = first.provenance.bytes()});
  for (int round = 0; round < 10 && choices.remaining_bytes() > 0; ++round) {
    const auto before = stages_by_id(table);
    try {
      offer(table, layout, choices);
    } catch (const Malformed&) {
      expect(stages_by_id(table) == before, "what is malformed changes nothing");
    } catch (const InvalidInput&) {
      expect(stages_by_id(table) == before, "what is refused changes nothing");
    }
  }
  read_back(table, layout);
}

}  // namespace

}  // namespace replaymesh::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  replaymesh::fuzz::run({data, size});
  return 0;
}
