// Write batches, their provenance and log records into a table. Each is refused with no change, or
// else what it brought can be drawn, assembled and exported with no further complaint.

#include "fuzz/samples.hpp"
#include "store/batch_chain.hpp"
#include "store/narrow_excerpt.hpp"
#include "store/step_merge.hpp"

namespace replaymesh::fuzz {

namespace {

Selection choose_selection(Choices& choices) {
  return choices.PickValueInArray({Selection::kPrioritized, Selection::kUniform, Selection::kFifo,
                                   Selection::kLifo, Selection::kHighest, Selection::kLowest});
}

void offer_batch(Table& table, const PackedBatch& valid, Choices& choices) {
  const std::vector<u8> batch = corrupt(valid.batch.bytes(), choices);
  const std::vector<u8> provenance = corrupt(valid.provenance.bytes(), choices);
  Insertion insertion{
      .lane = 1, .skip = choices.ConsumeIntegral<u8>() / 100u, .provenance = provenance};
  insertion.closes = choices.ConsumeIntegral<u8>() > 200;
  if (choices.ConsumeBool()) {
    insertion.max_items = valid.item_count;
    const std::vector<IdRun> runs{{choices.ConsumeIntegral<u8>(), insertion.max_items}};
    table.replay_insert(batch, insertion, Packed<IdRun>(corrupt(bytes_of(runs), choices)), 1,
                        choices.ConsumeIntegral<uint16_t>());
  } else {
    table.insert(batch, insertion);
  }
}

void offer_overwrite(Table& table, u64 id, Choices& choices) {
  const Layout& layout = table.layout();
  if (layout.mutable_cells.empty()) return;
  const u32 cell = layout.mutable_cells[choices.ConsumeBool()], steps = 2;
  ByteBuffer request;
  request.append(bytes_of<OverwriteHead>({{1, 1, choices.ConsumeIntegralInRange<u32>(0, 2)}}));
  request.append(bytes_of<u64>({id}));
  request.append(bytes_of<u32>({static_cast<u32>(layout.cells[cell].column), steps}));
  request.append(std::vector<u8>(steps * layout.cells[cell].bytes, 1));
  table.overwrites().apply(corrupt(request.bytes(), choices), 0);
  if (choices.ConsumeBool()) return;
  table.overwrites().replay(corrupt(table.overwrites().take_unsaved(SIZE_MAX).bytes(), choices));
}

void offer_changes(Table& table, Choices& choices) {
  const Export copy = table.exporter().items(table.by_age({}, 4), SIZE_MAX);
  const std::vector<u8> provenance = corrupt(copy.provenance.bytes(), choices);
  const auto states = table.states_of(Packed<u64>(bytes_of(copy.ids)));
  const u64 id = copy.ids.empty() ? 0 : copy.ids.back();
  switch (choices.ConsumeIntegralInRange(0, 5)) {
    case 5:
      return offer_overwrite(table, id, choices);
    case 0:
      return table.replay_export(corrupt(copy.batch.bytes(), choices), provenance, 0, 0);
    case 4:
      table.insert(corrupt(copy.batch.bytes(), choices),
                   {.closes = true, .provenance = provenance});
      return;
    case 1:
      return table.replay_states(Packed<ItemState>(corrupt(bytes_of(states), choices)));
    case 2:
      return table.replay_removal(Packed<IdRun>(corrupt(bytes_of<IdRun>({{id, 1}}), choices)));
    default:
      table.update(Packed<PriorityUpdate>(corrupt(bytes_of<PriorityUpdate>({{id, 2.0}}), choices)));
  }
}

void read_back(Table& table, const std::shared_ptr<Layout>& layout, Choices& choices) {
  const std::vector<Slot> everything = table.by_age({});
  expect(everything.size() == table.size(), "every item is found in order");
  const auto wide = table.excerpt(everything, all_columns(*layout), SIZE_MAX);
  assemble(*layout, wide->bytes());

  const std::vector<u32> columns = choose_columns(*layout, choices);
  const Narrowing narrowing(*layout, columns);
  const auto narrow = table.excerpt(everything, columns, SIZE_MAX, ExcerptForm::kNarrow);
  expect(assemble(narrowing.narrow_layout(), read_narrowed(narrowing, narrow->bytes()), columns) ==
             assemble(*layout, ExcerptReader(*layout, wide->bytes()), columns),
         "every form gives the same arrays");

  const std::vector<Slot> drawn = table.pick(std::min<size_t>(table.candidates(), 3), 0);
  const std::vector<u64> ids = table.ids_of(drawn);
  assemble(*layout, table.excerpt(drawn, all_columns(*layout), SIZE_MAX)->bytes());
  table.note_drawn(drawn, 0);
  table.end_lease(Packed<u64>(bytes_of(ids)), choices.ConsumeBool());

  Table copy(layout, {}, std::make_shared<IdCounter>(), 0);
  BatchChain chain(layout);
  StepMerge merge(layout, 1);
  for (std::vector<StreamRange> rest{kAllStreams}; !rest.empty();) {
    Export piece =
        table.exporter().streams(Packed<StreamRange>(bytes_of(rest)), {}, {.max_items = 3});
    table.overwrites().take_cut_by({*layout, piece.batch.bytes(), piece.provenance.bytes()}, 99);
    const PackedBatch linked = chain.link(piece.batch.bytes(), piece.provenance.bytes());
    copy.insert(linked.batch.bytes(), {.provenance = linked.provenance.bytes()});
    merge.feed(0, piece.batch.bytes(), piece.provenance.bytes());
    merge.gather(SIZE_MAX, SIZE_MAX);
    merge.take(std::vector<u32>{0});
    rest = std::move(piece.rest);
  }
  expect(copy.size() == table.size(), "an export has every item");
}

void run(Choices choices) {
  const auto layout = choose_layout(choices);
  const FixedSettings fixed{choose_selection(choices), choose_selection(choices),
                            choices.ConsumeIntegralInRange<u32>(0, 2)};
  Table table(layout, fixed, std::make_shared<IdCounter>(), 0);
  table.record_changes();
  table.configure({.capacity = choices.ConsumeIntegralInRange<size_t>(1, 20),
                   .priority_decay = 0.5,
                   .lowest_version = -1});
  WriteQueue queue(layout, kStreams, SIZE_MAX, 0);
  for (int round = 0; round < 6 && choices.remaining_bytes() > 0; ++round) {
    const std::vector<u64> before = table.ids_of(table.by_age({}));
    const PackedBatch batch = write_batch(*layout, queue, choices);
    try {
      if (choices.ConsumeIntegral<u8>() < 180) {
        offer_batch(table, batch, choices);
      } else {
        queue.forget_blocks();
        offer_changes(table, choices);
      }
    } catch (const Malformed&) {
      expect(table.ids_of(table.by_age({})) == before, "what is refused changes nothing");
      queue.forget_blocks();
    }
    if (choices.ConsumeBool())
      table.shrink_to(table.bytes() - table.blocks().pinned_bytes(), false);
    read_back(table, layout, choices);
  }
}

}  // namespace

}  // namespace replaymesh::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  replaymesh::fuzz::run({data, size});
  return 0;
}
