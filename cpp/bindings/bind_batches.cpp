// The learner's side: dealing rows to shards, and making arrays of their replies.

#include "bindings/early_arrays.hpp"
#include "bindings/excerpts.hpp"
#include "bindings/filling.hpp"
#include "bindings/jpeg_frames.hpp"
#include "store/assembly.hpp"
#include "store/deal.hpp"
#include "store/narrow_excerpt.hpp"
#include "store/table.hpp"

namespace replaymesh::bindings {

namespace {

// Shards' replies, from which one batch after another is taken.
struct Replies {
  // A row's probability is its weight times its reply's scale. `owners` may be empty for one reply.
  // It has a byte for each row, or a u32 if there are more replies than shards.
  Replies(std::shared_ptr<Projection> wanted, const py::list& excerpts,
          std::vector<double> reply_scales, std::string row_owners, bool are_wide = false,
          std::shared_ptr<EarlyArrays> early_arrays = nullptr)
      : projection(std::move(wanted)),
        early(std::move(early_arrays)),
        scales(std::move(reply_scales)),
        owners(std::move(row_owners)),
        has_wide_owners(are_wide) {
    for (py::handle excerpt : excerpts) narrows |= is_narrow(memory.emplace_back(excerpt).bytes());
    readers.reserve(memory.size());
    for (const Borrowed& excerpt : memory) {
      readers.push_back(narrows ? read_narrowed(projection->narrowing, excerpt.bytes())
                                : ExcerptReader(*projection->layout, excerpt.bytes()));
    }
  }

  size_t owner_of(size_t row) const {
    if (!has_wide_owners) return owners.empty() ? 0 : static_cast<Owner>(owners.at(row));
    return load<u32>(reinterpret_cast<const u8*>(&owners.at(4 * row + 3)) - 3);
  }

  const Layout& row_layout() const {
    return narrows ? projection->narrow_layout : *projection->layout;
  }

  std::shared_ptr<Projection> projection;
  // Only where all the rows are one batch.
  std::shared_ptr<EarlyArrays> early;
  std::deque<Borrowed> memory;
  std::vector<ExcerptReader> readers;
  std::vector<double> scales;
  std::string owners;
  bool has_wide_owners;
  size_t rows_taken = 0;
  // A batch's rows have one layout, so one narrow excerpt makes the others narrow too.
  bool narrows = false;
};

// One batch, which may still be being filled by another thread.
class BatchJob {
 public:
  BatchJob(std::shared_ptr<Replies> replies, size_t count)
      : projection_(replies->projection),
        replies_(std::move(replies)),
        probabilities_(count),
        assembly_(replies_->row_layout(), take_rows(count)) {
    if (replies_->early) {
      const EarlyFill& early = replies_->early->fill();
      assembly_.pass_over_blobs(early.filled_among(assembly_.items()));
      filled_bytes_ = early.filled_count() * early.item_bytes();
    }
    allocate_columns();
    bytes_ -= filled_bytes_;
  }
  // Straight from a table's blocks. They may change, so the arrays are filled at once.
  BatchJob(std::shared_ptr<Projection> projection, std::vector<ExcerptSource> items, double scale)
      : projection_(std::move(projection)),
        probabilities_(items.size()),
        assembly_(layout(), std::move(items)) {
    double* probability = probabilities_.mutable_data();
    for (const auto& [item, rows, _] : assembly_.items()) *probability++ = item.weight * scale;
    allocate_columns();
    for (const auto& [item, rows, future] : assembly_.items()) {
      touch_bytes(rows.row(item.first_step), 2 * size_t{rows.row_bytes});
      if (future.row > 0) touch_bytes(rows.row(future.row), rows.row_bytes);
    }
    assembly_.fill(std::exchange(outputs_, {}));
    bytes_ = 0;
  }
  BatchJob(const BatchJob&) = delete;

  size_t bytes() const { return bytes_ + filled_bytes_ + frame_bytes_; }

  void start() {
    try {
      start_decoding();
    } catch (const Malformed&) {
      // finish() meets it again. That is where the caller expects a batch to fail.
    }
    if (Filling* filling = large_filling()) filling->start();
  }

  py::tuple finish(double beta) {
    start_decoding();
    {
      Filling* filling = large_filling();
      const ReleaseGilFor copying(filling && filling->is_ready() ? 0 : bytes_);
      filling ? filling->finish() : assembly_.fill(outputs_);
    }
    if (decoding_) call_python(decoding_.attr("finish"));
    const auto& items = assembly_.items();
    const auto count = static_cast<py::ssize_t>(items.size());
    py::array_t<i64> ids(count);
    py::array_t<double> priorities(count);
    py::array_t<float> weights(count);
    i64* id = ids.mutable_data();
    double* priority = priorities.mutable_data();
    for (const ExcerptSource& source : items) {
      *id++ = static_cast<i64>(source.item.id);
      *priority++ = source.item.priority;
    }
    importance_weights({probabilities_.data(), items.size()}, beta, weights.mutable_data());
    return py::make_tuple(arrays_, ids, weights, probabilities_, priorities, step_counts());
  }

  py::array_t<i64> stages() const {
    py::array_t<i64> stages(assembly_.items().size());
    i64* stage = stages.mutable_data();
    for (const auto& [item, rows, _] : assembly_.items()) {
      *stage++ = stage_at(layout(), rows, item.first_step);
    }
    return stages;
  }

 private:
  const Layout& layout() const { return *projection_->layout; }

  Filling* large_filling() {
    if (!filling_ && bytes_ >= Filling::kBackgroundBytes)
      filling_.emplace(assembly_, outputs_, bytes_);
    return filling_ ? &*filling_ : nullptr;
  }

  std::vector<ExcerptSource> take_rows(size_t count) {
    std::vector<ExcerptSource> rows;
    rows.reserve(count);
    double* probability = probabilities_.mutable_data();
    for (Replies& from = *replies_; rows.size() < count; ++from.rows_taken) {
      const size_t owner = from.owner_of(from.rows_taken);
      rows.push_back(from.readers.at(owner).next());
      *probability++ = rows.back().item.weight * from.scales.at(owner);
    }
    return rows;
  }

  void start_decoding() {
    if (frame_outputs_.empty() || decoding_) return;
    JpegFrames frames(FrameList(replies_->row_layout(), assembly_, frame_outputs_), replies_,
                      py::tuple(arrays_));
    decoding_ = call_python(projection_->make_decoding, std::move(frames));
  }

  void allocate_columns() {
    outputs_.reserve(projection_->columns.size());
    for (const auto& [column, dtype, shape] : projection_->columns) {
      arrays_.append(allocate(column, dtype, shape));
    }
  }

  py::object allocate(u32 index, const py::dtype& dtype, const Shape& row_shape) {
    const Column& column = layout().columns.at(index);
    const auto rows = static_cast<py::ssize_t>(assembly_.row_count(index));
    const auto jpeg = projection_->jpeg_columns.find(index);
    const bool is_jpeg = jpeg != projection_->jpeg_columns.end();
    const bool is_variable = layout().cell_of(index).storage == Storage::kVariable && !is_jpeg &&
                             column.role != Role::kFutureSteps;
    Shape shape = is_variable ? row_shape : projection_->shape_of(index, rows, row_shape);
    if (is_variable) shape.insert(shape.begin(), assembly_.variable_elements(index));
    if (is_jpeg && projection_->make_decoding.is_none()) {
      return stored_frames(assembly_.shown_values(index), shape);
    }
    auto begun = replies_ && replies_->early ? replies_->early->hand_over(index) : std::nullopt;
    py::array values = begun ? std::move(*begun) : ArrayPool::make(dtype, shape);
    if (is_jpeg) {
      const auto [frame_bytes, is_planar, may_be_absent] = jpeg->second;
      frame_bytes_ += values.nbytes();
      frame_outputs_.push_back(
          {index, static_cast<u8*>(values.mutable_data()), frame_bytes, is_planar, may_be_absent});
      return values;
    }
    bytes_ += values.nbytes();
    outputs_.push_back({index, static_cast<u8*>(values.mutable_data()), nullptr});
    if (!is_variable) return values;
    py::array_t<i64> lengths(rows);
    outputs_.back().lengths = lengths.mutable_data();
    return py::make_tuple(values, lengths);
  }

  py::object step_counts() const {
    if (layout().rules.kind == ItemKind::kStep) return py::none();
    py::array_t<i64> counts(assembly_.items().size());
    for (py::ssize_t item = 0; item < counts.size(); ++item) {
      counts.mutable_data()[item] = static_cast<i64>(assembly_.steps(item).size());
    }
    return counts;
  }

  std::shared_ptr<Projection> projection_;
  std::shared_ptr<Replies> replies_;
  py::array_t<double> probabilities_;
  Assembly assembly_;
  py::list arrays_;
  std::vector<ColumnOutput> outputs_;
  // Of the arrays that are still to be filled.
  size_t bytes_ = 0;
  // Of what was filled in before the batch was whole.
  size_t filled_bytes_ = 0;
  // Still to be filled, for JPEG columns, which Python fills.
  std::vector<FrameOutput> frame_outputs_;
  size_t frame_bytes_ = 0;
  py::object decoding_;
  // Last, so that its threads are waited for before anything that they use is destroyed.
  std::optional<Filling> filling_;
};

// A draw straight into a batch, for a table in this process that gives no leases. It also returns
// the sum of the items' ages. There must be a candidate.
std::pair<std::unique_ptr<BatchJob>, double> draw_batch(Table& table,
                                                        std::shared_ptr<Projection> projection,
                                                        size_t count, u64 seed, double now) {
  const double scale = 1 / table.total_weight();
  const std::vector<Slot> slots = table.pick(count, seed);

  // A large batch is better decoded from an excerpt, when other threads can use the table again.
  const Layout& layout = *projection->layout;
  const double rows = 1.0 * count * layout.rules.span * (layout.context_steps + 1);
  std::unique_ptr<BatchJob> job;
  if (layout.heap_cells.empty() && layout.stage_count == 0 &&
      rows * layout.row_bytes < Filling::kBackgroundBytes / 4) {
    job = std::make_unique<BatchJob>(std::move(projection), table.sources_of(slots), scale);
  } else {
    py::list excerpts;
    excerpts.append(excerpt_of(table, slots, projection->numbers(), SIZE_MAX, ExcerptForm::kWide));
    job = std::make_unique<BatchJob>(
        std::make_shared<Replies>(std::move(projection), excerpts, std::vector{scale}, ""), count);
  }
  return {std::move(job), table.note_drawn(slots, now)};
}

// The values of a str or bytes column, as objects.
py::list split_values(py::handle values, const py::array_t<i64, py::array::c_style>& lengths,
                      bool as_text) {
  const Borrowed memory(values);
  Reader reader(memory.bytes());
  py::list objects(lengths.size());
  for (py::ssize_t index = 0; index < lengths.size(); ++index) {
    const Bytes value = reader.take(lengths.data()[index], 1);
    const char* data = reinterpret_cast<const char*>(value.data());
    PyObject* object = as_text ? PyUnicode_DecodeUTF8(data, value.size(), "surrogatepass")
                               : PyBytes_FromStringAndSize(data, value.size());
    if (!object && as_text) {
      // No writer of ours stores such text. It must not spoil every batch that it is drawn into.
      PyErr_Clear();
      object = PyUnicode_DecodeUTF8(data, value.size(), "replace");
    }
    if (!object) throw py::error_already_set();
    PyList_SET_ITEM(objects.ptr(), index, object);
  }
  return objects;
}

}  // namespace

void bind_batches(py::module_& module) {
  module.def("deal_rows",
             [](const std::vector<double>& shares, size_t batch_size, size_t batches, u64 seed) {
               const Deal deal = deal_rows(shares, batch_size, batches, seed);
               return py::make_tuple(to_bytes(deal.owners), deal.counts);
             });
  module.def("draw_batch", &draw_batch);
  module.def("set_fill_threads",
             [](size_t count) { Filling::threads = std::max<size_t>(count, 1); });
  module.def("split_values", &split_values);
  module.def("release_idle_arrays", &ArrayPool::release_idle);
  py::class_<Projection, std::shared_ptr<Projection>>(module, "Projection")
      .def(py::init<std::shared_ptr<Layout>, Projection::Columns, Projection::JpegColumns,
                    py::object>());
  py::class_<JpegFrames>(module, "JpegFrames")
      .def("__len__", &JpegFrames::size)
      .def("take", &JpegFrames::take)
      .def("spread", &JpegFrames::spread)
      .def("zero_blanks", &JpegFrames::zero_blanks);
  py::class_<BatchJob>(module, "BatchJob")
      .def_property_readonly("bytes", &BatchJob::bytes)
      .def("start", &BatchJob::start)
      .def("stages", &BatchJob::stages)
      .def("finish", &BatchJob::finish);
  py::class_<EarlyArrays, std::shared_ptr<EarlyArrays>>(module, "EarlyArrays")
      .def(py::init<std::shared_ptr<Projection>, size_t>())
      .def("suits", &EarlyArrays::suits)
      .def("take", &EarlyArrays::take);
  py::class_<Replies, std::shared_ptr<Replies>>(module, "Replies")
      .def(py::init<std::shared_ptr<Projection>, py::list, std::vector<double>, std::string, bool,
                    std::shared_ptr<EarlyArrays>>(),
           py::arg(), py::arg(), py::arg(), py::arg(), py::arg("are_wide") = false,
           py::arg("early") = py::none())
      .def("next_batch", [](std::shared_ptr<Replies> self, size_t count) {
        return std::make_unique<BatchJob>(std::move(self), count);
      });
}

}  // namespace replaymesh::bindings
