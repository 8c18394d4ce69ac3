// Overwriting the mutable cells of stored steps, and saving that in the background.
//
// Each such cell has a stamp, which is 0 as written and rises with each overwrite. Where two copies
// of a step meet, the higher stamp stands. So all copies on a shard agree, whatever order they came
// in, and a log can name steps by their places, whichever blocks hold them.
//
// What a client sends, for steps from one `start` in each item:
//
//   OverwriteHead | u64 ids | u32 columns | for each column: u32 steps of each item, their values
//
// What a log keeps:
//
//   for each stretch of steps: SavedStretch, their values
#pragma once

#include "store/block_store.hpp"

namespace replaymesh {

struct OverwriteHead {
  u32 item_count;
  u32 column_count;
  u32 start;
};

struct SavedStretch {
  StreamPlace place;
  u64 stamp;
  u32 cell;
  u32 count;
};

class Overwrites {
 public:
  Overwrites(const Layout& layout, BlockStore& blocks, const ItemIndex& index)
      : layout_(layout), blocks_(blocks), index_(index) {}

  // Returns how many of the ids name an item. Values beyond an item's last step are left out.
  size_t apply(Bytes request, double clock);
  // Makes a block's rows from `first_row` on agree with the other copies of their steps.
  void reconcile(u32 block, u32 first_row, bool is_continued);

  // Until then nothing counts as unsaved.
  void record() { records_ = true; }
  size_t unsaved_count() const { return unsaved_.size(); }
  size_t bytes() const { return unsaved_.size() * kBytesPerUnsaved; }
  // The oldest overwrites, up to the one that passes `max_bytes`.
  ByteBuffer take_unsaved(size_t max_bytes);
  // The same for those of which an exported piece has only a part. They must be in the log before
  // the piece is, or a restore would have that part alone. Also returns whether these are all.
  std::pair<ByteBuffer, bool> take_cut_by(const WriteBatch& piece, size_t max_bytes);
  void replay(Bytes saved);

 private:
  static constexpr size_t kBytesPerUnsaved = 80;

  // One item's overwrite: its stamp, and its stream's key.
  using Name = std::pair<u64, u64>;
  struct Positions {
    u64 begin;
    u64 end;
  };
  struct Given {
    const Column& column;
    Packed<u32> counts;
    Bytes values;
  };
  // One copy of one step.
  struct Copy {
    Block& block;
    u32 row;
    u64 position;
  };

  std::vector<Given> parse_columns(Reader& reader, OverwriteHead head) const;
  void overwrite_item(const Item& item, std::span<const Given> columns, size_t number, u32 start);
  template <class Visit>
  void for_each_copy(u64 key, Positions positions, Visit visit);
  u64 stamp_of(const Copy& copy, const Cell& cell) const;
  const u8* value_of(const Copy& copy, const Cell& cell) const;
  void write(const Copy& copy, const Cell& cell, u64 stamp, const u8* value);
  void note_unsaved(Name name, Positions positions);
  void forget_a_superseded_one();
  bool save(Name name, size_t max_bytes, ByteBuffer& out);
  void append_values(Name name, Positions positions, ByteBuffer& out);

  const Layout& layout_;
  BlockStore& blocks_;
  const ItemIndex& index_;
  u64 last_stamp_ = 0;
  bool records_ = false;
  std::map<Name, Positions> unsaved_;
  // Where the search for superseded ones goes on.
  Name checked_{};
  // Scratch space: the positions of an item's steps.
  std::vector<u64> steps_;
};

}  // namespace replaymesh
