#include "store/batch_chain.hpp"

namespace replaymesh {

PackedBatch BatchChain::link(Bytes bytes, Bytes provenance) {
  const WriteBatch batch(*layout_, bytes, provenance);
  for (const Run& run : batch.runs) {
    require_format(!run.head.continues, "an exported piece does not stand alone");
  }
  PackedBatch linked;
  if (const auto ghost = shared_ghost(batch)) {
    linked = shorten(batch, bytes, *ghost);
  } else {
    linked.batch.append(bytes);
    linked.provenance.append(provenance);
  }
  linked.item_count = batch.items.size();
  remember(batch, linked);
  return linked;
}

// The row of the first run at which the run before had its ghost, if the two agree up to there.
std::optional<u32> BatchChain::shared_ghost(const WriteBatch& batch) const {
  if (!ghost_place_ || batch.provenance.places.empty()) return std::nullopt;
  const Run& run = batch.runs[0];
  const StreamPlace place = batch.provenance.places[0];
  const u64 distance = ghost_place_->position - place.position;
  const u32 contiguous = run.jumps.empty() ? run.rows.count : run.jumps[0].row;
  if (place.key != ghost_place_->key || distance >= std::min(contiguous, tail_rows_) ||
      run.head.stream != stream_ || ghost_row_ + run.rows.count > kMaxBlockRows / 2 ||
      u64{next_ref_} + run.head.heap_units > kNoBlob / 2) {
    return std::nullopt;
  }
  const auto ghost = static_cast<u32>(distance);
  const size_t row_bytes = size_t{tail_rows_} * layout_->row_bytes;
  const Rows tail{
      tail_.data(), layout_->row_bytes, tail_rows_, {tail_.bytes().subspan(row_bytes), 0}};
  for (u32 row = 0; row <= ghost; ++row) {
    if (!same_row(*layout_, run.rows, row, tail, tail_rows_ - 1 - ghost + row, row == ghost)) {
      return std::nullopt;
    }
  }
  return ghost;
}

PackedBatch BatchChain::shorten(const WriteBatch& batch, Bytes bytes, u32 ghost) const {
  const Run& run = batch.runs[0];
  const u32 shift = ghost_row_ - ghost;
  ByteBuffer out;
  out.reserve(bytes.size());
  out.append({bytes.data(), run.rows.data});
  u8* items = out.data() + sizeof(WriteBatchHead) + batch.runs.size() * sizeof(RunHead);
  for (size_t index = 0; index < batch.items.size(); ++index) {
    WrittenItem item = batch.items[index];
    if (item.run == 0) item.row += shift;
    store(items + index * sizeof item, item);
  }

  std::vector<BlobCopier> copiers;
  for (size_t index = 0; index < layout_->heap_cells.size(); ++index) {
    const Cell& cell = layout_->cells[layout_->heap_cells[index]];
    copiers.emplace_back(run.rows.last_blobs(cell, ghost + cell.is_paired()), last_blobs_[index]);
  }
  HeapWriter heap{out, next_ref_};
  copy_rows(*layout_, run.rows, ghost, run.rows.count, out,
            [&](size_t cell, BlobRef ref) { return copiers[cell].copy(run.rows.heap, ref, heap); });
  store(out.data() + sizeof(WriteBatchHead),
        RunHead{stream_, true, ghost_row_, run.rows.count - ghost, next_ref_,
                heap.next_ref - next_ref_});
  const Bytes old_heap = run.rows.heap.bytes;
  out.append({old_heap.data() + old_heap.size(), bytes.data() + bytes.size()});

  Provenance provenance = batch.provenance;
  provenance.places[0].position += ghost;
  for (RunJump& jump : provenance.jumps) jump.row += jump.run == 0 ? shift : 0;
  return {std::move(out), provenance.packed()};
}

void BatchChain::remember(const WriteBatch& whole, const PackedBatch& linked) {
  ghost_place_.reset();
  if (whole.provenance.places.empty() || layout_->repeated_rows == 0) return;
  const Run& run = whole.runs.back();
  const RunJump from =
      run.jumps.empty() ? RunJump{0, 0, whole.provenance.places.back().position} : run.jumps.back();
  const u32 ghost = run.rows.count - 1;
  const u32 begin = std::max(from.row, tail_start(*layout_, run.rows, ghost));
  std::vector<BlobCopier> copiers(layout_->heap_cells.size());
  tail_.truncate(0);
  HeapWriter heap{tail_, 0};
  copy_rows(*layout_, run.rows, begin, run.rows.count, tail_,
            [&](size_t cell, BlobRef ref) { return copiers[cell].copy(run.rows.heap, ref, heap); });
  tail_rows_ = run.rows.count - begin;

  const WriteBatch sent(*layout_, linked.batch.bytes());
  const Run& last = sent.runs.back();
  if (!last.head.continues) last_blobs_.assign(layout_->heap_cells.size(), {});
  for (size_t index = 0; index < last_blobs_.size(); ++index) {
    last_blobs_[index] =
        last.last_blobs(layout_->cells[layout_->heap_cells[index]], last_blobs_[index]);
  }
  stream_ = last.head.stream;
  ghost_row_ = last.head.first_row + last.rows.count - 1;
  next_ref_ = last.head.first_ref + last.head.heap_units;
  ghost_place_ = {whole.provenance.places.back().key, from.position + (ghost - from.row)};
}

}  // namespace replaymesh
