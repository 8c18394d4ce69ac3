#include "store/assembly.hpp"

#include "codec/frame_codec.hpp"
#include "codec/stream_copy.hpp"
#include "store/power.hpp"

namespace replaymesh {

bool shows_blobs(const Layout& layout, u32 column) {
  const Cell& cell = layout.cell_of(column);
  const Role role = layout.columns[column].role;
  return (role == Role::kCopy || role == Role::kFuture) && cell.in_heap() &&
         cell.storage != Storage::kVariable;
}

size_t rows_per_item(const Layout& layout, u32 column) {
  const bool shows_one =
      layout.rules.kind == ItemKind::kStep || layout.columns[column].first_step_only;
  return shows_one ? 1 : layout.rules.span;
}

size_t bytes_per_item(const Layout& layout, u32 column) {
  return rows_per_item(layout, column) * layout.columns[column].stack *
         layout.cell_of(column).bytes;
}

// Decodes one cell's blobs. A stack seldom spans more than two key frames, so it remembers two.
class Assembly::FrameDecoder {
 public:
  void decode(const Cell& cell, const HeapView& heap, BlobRef ref, u8* to, bool streams = false) {
    const Blob blob = heap.at(ref);
    if (blob.encoding == Encoding::kDelta) {
      const Bytes key = whole_frame(cell, heap.at(blob.key));
      require_format(codec::decode_delta(blob.bytes, key, {to, cell.bytes}), "a frame is damaged");
    } else if (streams) {
      codec::stream_copy(to, whole_frame(cell, blob).data(), cell.bytes);
    } else {
      copy_bytes(to, whole_frame(cell, blob).data(), cell.bytes);
    }
  }

  // For a batch too large for the caches: puts a stack together in them, and streams it out.
  void stream_stack(const Cell& cell, const HeapView& heap, std::span<const BlobRef> refs, u8* to) {
    const size_t count = refs.size(), bytes = cell.bytes;
    staging_.resize((count + 1) * bytes);
    // `next_obs` is usually `obs` moved on by one frame.
    const bool slides =
        staged_.size() == count &&
        std::equal(staged_.begin() + 1, staged_.end(), refs.begin(),
                   [&](const u8* blob, BlobRef ref) { return blob == heap.at(ref).bytes.data(); });
    if (!slides) staged_.clear();
    for (BlobRef ref : slides ? refs.last(1) : refs) {
      decode(cell, heap, ref, &staging_[staged_.size() * bytes]);
      staged_.push_back(heap.at(ref).bytes.data());
    }
    codec::stream_copy(to, &staging_[slides * bytes], count * bytes);
  }

 private:
  struct Key {
    const u8* encoded = nullptr;
    std::vector<u8> frame;
  };

  Bytes whole_frame(const Cell& cell, const Blob& blob) {
    if (blob.encoding == Encoding::kRaw) {
      require_format(blob.bytes.size() == cell.bytes, "a value does not fit its field");
      return blob.bytes;
    }
    if (latest_.encoded != blob.bytes.data()) std::swap(latest_, earlier_);
    if (latest_.encoded != blob.bytes.data()) {
      latest_.frame.resize(cell.bytes);
      require_format(blob.encoding == Encoding::kKeyFrame &&
                         codec::decode_key(blob.bytes, cell.image_row_bytes, latest_.frame),
                     "a key frame is damaged");
      latest_.encoded = blob.bytes.data();
    }
    return latest_.frame;
  }

  Key latest_, earlier_;
  // Decoded frames, and the blob that each came from.
  std::vector<u8> staging_;
  std::vector<const u8*> staged_;
};

Assembly::Assembly(const Layout& layout, std::vector<ExcerptSource> items)
    : layout_(layout), items_(std::move(items)), first_steps_(items_.size() + 1) {
  steps_.reserve(items_.size());
  for (size_t index = 0; index < items_.size(); ++index) {
    const auto& [item, rows, _] = items_[index];
    for_each_step(layout_, rows, item.first_step, [&](u32 row) { steps_.push_back(row); });
    first_steps_[index + 1] = steps_.size();
  }
}

size_t Assembly::first_row(const Column& column, size_t item) const {
  if (layout_.rules.kind == ItemKind::kStep || column.first_step_only) return item;
  return layout_.rules.kind == ItemKind::kSequence ? item * layout_.rules.span : first_steps_[item];
}

// For a table of step items, which is the commonest by far: calls visit(item, its rows, the row of
// the step that a copied column shows). Several times as fast as the general way below.
template <class Visit>
void Assembly::for_each_shown_step(const Column& column, Visit visit) const {
  // In locals, as the compiler must assume that writing a byte changes any member.
  const std::span items(items_);
  const u32* steps = steps_.data();
  const size_t* ends = first_steps_.data() + 1;
  const bool shows_last = column.from_last_step;
  if (column.role == Role::kFuture) {
    for (size_t index = 0; index < items.size(); ++index) {
      visit(index, items[index].rows, items[index].future.row - 1);
    }
    return;
  }
  for (size_t index = 0; index < items.size(); ++index) {
    const auto& [item, rows, _] = items[index];
    visit(index, rows, shows_last ? steps[ends[index] - 1] : item.first_step);
  }
}

// Calls visit(output row, position among the item's steps) for what a copied column shows.
template <class Visit>
void Assembly::for_each_row(const Column& column, size_t item, Visit visit) const {
  const auto [begin, end] = shown_positions(layout_, column, steps(item).size());
  size_t row = first_row(column, item);
  for (size_t position = begin; position < end; ++position) visit(row++, position);
}

void Assembly::zero_padding(const Column& column, size_t item, u8* data, size_t row_bytes) const {
  if (layout_.rules.kind != ItemKind::kSequence || column.first_step_only) return;
  const size_t begin = first_row(column, item) + steps(item).size();
  std::fill(data + begin * row_bytes, data + first_row(column, item + 1) * row_bytes, u8{0});
}

size_t Assembly::variable_elements(u32 index) const {
  const Column& column = layout_.columns[index];
  const Cell& cell = layout_.cells[column.cell];
  size_t bytes = 0;
  for (size_t item = 0; item < items_.size(); ++item) {
    const Rows& rows = items_[item].rows;
    for_each_row(column, item, [&](size_t, size_t position) {
      const u32 row = shown_step(column, item, position) + column.reads_following_row;
      const size_t size = rows.heap.at(rows.ref(row, cell)).bytes.size();
      require_format(size % cell.bytes == 0, "a value does not fit its field");
      bytes += size;
    });
  }
  return bytes / cell.bytes;
}

std::vector<ShownValue> Assembly::shown_values(u32 index) const {
  const Column& column = layout_.columns[index];
  const Cell& cell = layout_.cells[column.cell];
  std::vector<ShownValue> values(row_count(index) * column.stack);
  for (size_t item = 0; item < items_.size(); ++item) {
    const Rows& rows = items_[item].rows;
    for_each_row(column, item, [&](size_t output_row, size_t position) {
      for_each_frame(rows, column, shown_step(column, item, position), [&](u32 place, u32 row) {
        values[output_row * column.stack + place] = {rows.heap.at(rows.ref(row, cell)).bytes,
                                                     &items_[item].item};
      });
    });
  }
  return values;
}

void Assembly::fill_variable(const ColumnOutput& output) const {
  const Column& column = layout_.columns[output.column];
  const Cell& cell = layout_.cells[column.cell];
  std::fill_n(output.lengths, row_count(output.column), 0);
  u8* to = output.data;
  for (size_t item = 0; item < items_.size(); ++item) {
    const Rows& rows = items_[item].rows;
    for_each_row(column, item, [&](size_t output_row, size_t position) {
      const u32 row = shown_step(column, item, position) + column.reads_following_row;
      const Bytes value = rows.heap.at(rows.ref(row, cell)).bytes;
      copy_bytes(to, value.data(), value.size());
      to += value.size();
      output.lengths[output_row] = static_cast<i64>(value.size() / cell.bytes);
    });
  }
}

void Assembly::fill_flags(const ColumnOutput& output) const {
  const Column column = layout_.columns[output.column];
  const u8 flag = layout_.cells[column.cell].flag;
  const bool shows_cuts = flag == kTruncated && (layout_.rules.span > 1 || layout_.has_future);
  if (layout_.rules.kind == ItemKind::kStep && !shows_cuts) {
    return for_each_shown_step(column, [=, to = output.data](size_t item, Rows rows, u32 step) {
      to[item] = (rows.flags(step) & flag) != 0;
    });
  }
  for (size_t item = 0; item < items_.size(); ++item) {
    for_each_row(column, item, [&](size_t row, size_t position) {
      const Rows& rows = items_[item].rows;
      const u8 flags = shows_cuts ? flags_shown(layout_, rows, steps(item), position)
                                  : rows.flags(steps(item)[position]);
      output.data[row] = (flags & flag) != 0;
    });
    zero_padding(column, item, output.data, 1);
  }
}

void Assembly::fill_inline(const ColumnOutput& output) const {
  const Column column = layout_.columns[output.column];
  const size_t bytes = layout_.cells[column.cell].bytes, offset = layout_.cells[column.cell].offset;
  if (bytes == 0) return;
  if (layout_.rules.kind == ItemKind::kStep && column.stack == 1) {
    return for_each_shown_step(column, [=, to = output.data](size_t item, Rows rows, u32 step) {
      copy_few_bytes(to + item * bytes, rows.row(step + column.reads_following_row) + offset,
                     bytes);
    });
  }
  for (size_t item = 0; item < items_.size(); ++item) {
    const Rows& rows = items_[item].rows;
    for_each_row(column, item, [&](size_t output_row, size_t position) {
      u8* to = output.data + output_row * column.stack * bytes;
      for_each_frame(rows, column, shown_step(column, item, position), [&](u32 place, u32 row) {
        copy_few_bytes(to + place * bytes, rows.row(row) + offset, bytes);
      });
    });
    zero_padding(column, item, output.data, column.stack * bytes);
  }
}

void Assembly::fill_blobs(const ColumnOutput& output, size_t item, size_t batch_items,
                          FrameDecoder& decoder) const {
  const Column& column = layout_.columns[output.column];
  const Cell& cell = layout_.cells[column.cell];
  const Rows& rows = items_[item].rows;
  const size_t bytes = cell.bytes;
  // Streaming pays for stacks that fit the caches, in a column that does not.
  constexpr size_t kMaxStack = 16, kMaxStackBytes = 128 << 10, kMinColumnBytes = 6 << 20;
  const bool is_large = column.stack * bytes * first_row(column, batch_items) >= kMinColumnBytes;
  const bool streams = is_large && column.stack > 1 && column.stack <= kMaxStack &&
                       column.stack * bytes <= kMaxStackBytes;
  for_each_row(column, item, [&](size_t output_row, size_t position) {
    u8* to = output.data + output_row * column.stack * bytes;
    BlobRef refs[kMaxStack];
    for_each_frame(rows, column, shown_step(column, item, position), [&](u32 place, u32 row) {
      if (streams) {
        refs[place] = rows.ref(row, cell);
      } else {
        decoder.decode(cell, rows.heap, rows.ref(row, cell), to + place * bytes, is_large);
      }
    });
    if (streams) decoder.stream_stack(cell, rows.heap, {refs, column.stack}, to);
  });
  zero_padding(column, item, output.data, column.stack * bytes);
}

void Assembly::fill_future_steps(const ColumnOutput& output) const {
  for (size_t item = 0; item < items_.size(); ++item) {
    store(output.data + item * sizeof(i64), i64{items_[item].future.steps_ahead});
  }
}

void Assembly::fill_generated(const ColumnOutput& output) const {
  const Column& column = layout_.columns[output.column];
  const u32 elements = column.role == Role::kDiscount ? 1 : element_count(layout_, output.column);
  const auto write = [&](size_t row, u32 element, double value) {
    write_float(column.number, output.data + (row * elements + element) * column.number.bytes,
                value);
  };
  const double full_discount = std::pow(layout_.rules.gamma, layout_.rules.span);
  for (size_t item = 0; item < items_.size(); ++item) {
    const Rows& rows = items_[item].rows;
    const Steps covered = steps(item);
    for (u32 element = 0; element < elements; ++element) {
      if (column.role == Role::kSum) {
        write(item, element, discounted_sum(layout_, rows, covered, output.column, element));
      } else if (column.role == Role::kLambdaReturn) {
        for_each_lambda_return(layout_, rows, covered, element,
                               [&](size_t position, double lambda_return, double) {
                                 write(first_row(column, item) + position, element, lambda_return);
                               });
      } else if (rows.flags(covered.back()) & kTerminated) {
        write(item, 0, 0);
      } else {
        const bool is_full = covered.size() == layout_.rules.span;
        write(item, 0, is_full ? full_discount : std::pow(layout_.rules.gamma, covered.size()));
      }
    }
    zero_padding(column, item, output.data, elements * column.number.bytes);
  }
}

void Assembly::fill_whole(const ColumnOutput& output) const {
  const Storage storage = layout_.cell_of(output.column).storage;
  const Role role = layout_.columns[output.column].role;
  if (role == Role::kFutureSteps) {
    fill_future_steps(output);
  } else if (role != Role::kCopy && role != Role::kFuture) {
    fill_generated(output);
  } else if (storage == Storage::kFlag) {
    fill_flags(output);
  } else if (storage == Storage::kInline) {
    fill_inline(output);
  } else {
    fill_variable(output);
  }
}

void Assembly::fill(std::span<const ColumnOutput> outputs) const {
  Piece blobs{{}, 0, items_.size()};
  for (const ColumnOutput& output : outputs) {
    shows_blobs(layout_, output.column) ? blobs.outputs.push_back(output) : fill_whole(output);
  }
  if (!blobs.outputs.empty()) fill(blobs);
}

std::vector<Assembly::Piece> Assembly::split(std::span<const ColumnOutput> outputs,
                                             size_t count) const {
  std::vector<Piece> pieces;
  std::vector<ColumnOutput> blobs;
  for (const ColumnOutput& output : outputs) {
    shows_blobs(layout_, output.column) ? blobs.push_back(output) : pieces.push_back({{output}});
  }
  count = blobs.empty() ? 0 : std::min(count, items_.size());
  for (size_t piece = 0; piece < count; ++piece) {
    pieces.push_back({blobs, items_.size() * piece / count, items_.size() * (piece + 1) / count});
  }
  return pieces;
}

void Assembly::fill(const Piece& piece) const {
  if (!shows_blobs(layout_, piece.outputs.front().column)) return fill_whole(piece.outputs.front());
  // Item by item, so that `obs` and `next_obs` share their key frames.
  std::vector<FrameDecoder> decoders(layout_.cells.size());
  for (size_t item = piece.begin; item < piece.end; ++item) {
    if (!has_blobs_filled_.empty() && has_blobs_filled_[item]) continue;
    for (const ColumnOutput& output : piece.outputs) {
      fill_blobs(output, item, items_.size(), decoders[layout_.columns[output.column].cell]);
    }
  }
  codec::finish_streaming();
}

void Assembly::fill_among(std::span<const ColumnOutput> outputs, Packed<u32> places,
                          size_t count) const {
  std::vector<FrameDecoder> decoders(layout_.cells.size());
  for (size_t item = 0; item < items_.size(); ++item) {
    for (ColumnOutput output : outputs) {
      output.data += (places[item] - item) * bytes_per_item(layout_, output.column);
      fill_blobs(output, item, count, decoders[layout_.columns[output.column].cell]);
    }
  }
  codec::finish_streaming();
}

void importance_weights(std::span<const double> probabilities, double beta, float* weights) {
  // The table's size cancels out of (size * p) ** -beta over its largest value.
  double lowest = INFINITY;
  for (double probability : probabilities) lowest = std::min(lowest, probability);
  std::vector<double> ratios(probabilities.begin(), probabilities.end());
  for (double& ratio : ratios) ratio = ratio > lowest ? lowest / ratio : 1;
  raise_all(ratios, beta);
  std::ranges::copy(ratios, weights);
}

}  // namespace replaymesh
