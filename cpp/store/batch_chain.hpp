// Turns exported pieces, each of which stands alone, into write batches that continue the one
// before, so that an archive holds no step twice. A table takes them in order, in one lane.
#pragma once

#include <memory>

#include "store/write_batch.hpp"

namespace replaymesh {

class BatchChain {
 public:
  explicit BatchChain(std::shared_ptr<const Layout> layout) : layout_(std::move(layout)) {}

  // The batch, less the rows at its start that the one before ended with.
  PackedBatch link(Bytes batch, Bytes provenance);

 private:
  std::optional<u32> shared_ghost(const WriteBatch& batch) const;
  PackedBatch shorten(const WriteBatch& batch, Bytes bytes, u32 ghost) const;
  void remember(const WriteBatch& whole, const PackedBatch& linked);

  std::shared_ptr<const Layout> layout_;
  // The end of the last run so far: the place of its ghost, and the rows that items may share.
  std::optional<StreamPlace> ghost_place_;
  ByteBuffer tail_;
  u32 tail_rows_ = 0;
  // How the receiver knows that end.
  u32 stream_ = 0;
  u32 ghost_row_ = 0;
  BlobRef next_ref_ = 0;
  std::vector<LastBlobs> last_blobs_;
};

}  // namespace replaymesh
