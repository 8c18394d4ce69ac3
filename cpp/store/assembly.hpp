// The reader's side of the store: turns items from excerpts into a batch's arrays.
#pragma once

#include "store/excerpt.hpp"

namespace replaymesh {

// Memory for one column, as large as Assembly says.
struct ColumnOutput {
  u32 column;
  u8* data;
  // For a variable cell: the number of elements in each row.
  i64* lengths;
};

struct ShownValue {
  Bytes bytes;
  // Null for padding.
  const ExcerptItem* item = nullptr;
};

// Whether a column's values are of one size, and too large to be kept in rows.
bool shows_blobs(const Layout& layout, u32 column);
// Unless items are episodes. The second is for a column that shows blobs.
size_t rows_per_item(const Layout& layout, u32 column);
size_t bytes_per_item(const Layout& layout, u32 column);

class Assembly {
 public:
  Assembly(const Layout& layout, std::vector<ExcerptSource> items);

  const std::vector<ExcerptSource>& items() const { return items_; }
  Steps steps(size_t item) const {
    return Steps(steps_).subspan(first_steps_[item], first_steps_[item + 1] - first_steps_[item]);
  }
  // A column has one row for each item, for each place in a sequence, or for each step of episodes.
  size_t row_count(u32 column) const { return first_row(layout_.columns[column], items_.size()); }
  size_t variable_elements(u32 column) const;
  // For a variable cell: the stored value at each place of each row's stack.
  std::vector<ShownValue> shown_values(u32 column) const;

  // Touches nothing but `outputs`, so it may run on any thread.
  void fill(std::span<const ColumnOutput> outputs) const;

  // One column whole, or the columns of large fixed values for the items [begin, end).
  struct Piece {
    std::vector<ColumnOutput> outputs;
    size_t begin = 0, end = 0;
  };
  // The same work, in about so many pieces that may be filled at the same time.
  std::vector<Piece> split(std::span<const ColumnOutput> outputs, size_t count) const;
  void fill(const Piece& piece) const;

  // For the columns that show blobs, in a batch of `count` items: these are at rising `places`.
  void fill_among(std::span<const ColumnOutput> outputs, Packed<u32> places, size_t count) const;
  // Has fill() leave those columns alone for these items.
  void pass_over_blobs(std::vector<bool> items) { has_blobs_filled_ = std::move(items); }

 private:
  class FrameDecoder;

  size_t first_row(const Column& column, size_t item) const;
  u32 shown_step(const Column& column, size_t item, size_t position) const {
    return column.role == Role::kFuture ? items_[item].future.row - 1 : steps(item)[position];
  }
  template <class Visit>
  void for_each_shown_step(const Column& column, Visit visit) const;
  template <class Visit>
  void for_each_row(const Column& column, size_t item, Visit visit) const;
  void zero_padding(const Column& column, size_t item, u8* data, size_t row_bytes) const;
  void fill_flags(const ColumnOutput& output) const;
  void fill_inline(const ColumnOutput& output) const;
  void fill_variable(const ColumnOutput& output) const;
  void fill_future_steps(const ColumnOutput& output) const;
  void fill_generated(const ColumnOutput& output) const;
  void fill_whole(const ColumnOutput& output) const;
  void fill_blobs(const ColumnOutput& output, size_t item, size_t batch_items,
                  FrameDecoder& decoder) const;

  const Layout& layout_;
  std::vector<ExcerptSource> items_;
  std::vector<u32> steps_;
  std::vector<size_t> first_steps_;
  // By item, or empty.
  std::vector<bool> has_blobs_filled_;
};

// Importance weights, scaled so that the largest is 1.
void importance_weights(std::span<const double> probabilities, double beta, float* weights);

}  // namespace replaymesh
