#include "store/give_back.hpp"

namespace replaymesh {

GivenBack batch_from_excerpt(const Layout& layout, Bytes excerpt, Packed<DrawnItem> drawn,
                             size_t skip, u32 max_times_sampled) {
  ExcerptReader reader(layout, excerpt);
  require_format(reader.remaining() == drawn.size(), "an excerpt has other items than its sidecar");
  GivenBack result;
  Provenance provenance;
  std::vector<RunHead> heads;
  std::vector<WrittenItem> items;
  std::vector<ItemState> states;
  ByteBuffer data;
  for (size_t index = 0; index < drawn.size(); ++index) {
    const ExcerptSource source = reader.next();
    const auto [place, arrival, state, before, _] = drawn[index];
    if (index < skip) continue;
    if (u64{state.times_sampled} + 1 < max_times_sampled) {
      result.other_ids.push_back(state.id);
      continue;
    }
    // Each item is a run of its own. The table joins those that share rows.
    const Rows& rows = source.rows;
    const u32 first = source.item.first_step;
    std::vector<BlobCopier> copiers(layout.heap_cells.size());
    HeapWriter heap{data, 0};
    copy_rows(layout, rows, 0, rows.count, data,
              [&](size_t cell, BlobRef ref) { return copiers[cell].copy(rows.heap, ref, heap); });
    items.push_back({static_cast<u32>(heads.size()), first, state.priority});
    provenance.starts.push_back({static_cast<u32>(heads.size()), before});
    heads.push_back({0, false, 0, rows.count, 0, heap.next_ref});
    states.push_back(state);
    provenance.places.push_back({place.key, place.position - std::min<u64>(place.position, first)});
    provenance.arrivals.push_back(arrival);
  }
  const auto count = static_cast<u32>(items.size());
  ByteBuffer& out = result.used_up.batch;
  out.append_value(WriteBatchHead{count, count, count});
  for (Bytes part : {bytes_of(heads), bytes_of(items), bytes_of(states), data.bytes()}) {
    out.append(part);
  }
  result.used_up.provenance = provenance.packed();
  result.used_up.item_count = count;
  return result;
}

}  // namespace replaymesh
