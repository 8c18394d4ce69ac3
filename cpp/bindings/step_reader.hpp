// Finds the bytes of each field in a user's step. It handles only what already has the right
// structure and type; the rest goes to two Python functions, which convert it or say what is wrong.
#pragma once

#include "bindings/call_memory.hpp"
#include "bindings/python.hpp"
#include "store/write_queue.hpp"

namespace replaymesh::bindings {

// The axes that come before a field's own: none, [env], [time] or [time, env].
struct LeadingAxes {
  py::ssize_t lengths[2];
  int count = 0;
};

// Pointers into one step, and what keeps them valid.
struct ReadStep {
  CallVector<ColumnInput> columns;
  CallVector<py::object> owners;
  // For each column: a scalar's bytes, or where one ragged value starts and ends.
  CallVector<std::array<i64, 2>> scratch;
  size_t bytes = 0;
};

class StepReader {
 public:
  // `tree` nests dicts and tuples round column numbers. `leaves` has for each column its dtype,
  // shape, whether it is ragged, and the size from which `convert` must see a number that float32
  // does not hold exactly; or None for str, bytes and JPEG. `encode` gets the values of all of
  // `jpeg_columns` at once, with the mask.
  StepReader(py::handle tree, const py::list& leaves, py::object flatten, py::object convert,
             std::vector<u32> jpeg_columns, py::object encode);

  ReadStep read(py::handle step, LeadingAxes leading, py::handle mask, CallMemory& memory) const;
  // From now on, large numbers are rounded without `convert`.
  void allow_rounding();

 private:
  struct Node {
    enum Kind { kLeaf, kDict, kTuple } kind;
    u32 column = 0;
    py::object key;
    // A named tuple's `_fields`.
    py::object names;
    std::vector<Node> children;
  };
  struct Leaf {
    // Null for str, bytes and JPEG.
    py::object dtype;
    py::object scalar_type;
    std::vector<py::ssize_t> shape;
    char kind = 0;
    size_t element_bytes = 0;
    size_t bytes = 0;
    bool is_ragged = false;
    bool is_jpeg = false;
    double exact_from = INFINITY;
  };

  static Node parse(py::handle tree);
  static bool has_names_of(const Node& node, PyObject* tuple);
  static bool collect(const Node& node, PyObject* value, std::span<py::object> values);
  const u8* exact_array(const Leaf& leaf, PyObject* value, LeadingAxes leading) const;
  bool read_as_is(const Leaf& leaf, PyObject* value, LeadingAxes leading, i64* scratch,
                  ColumnInput& input) const;
  static bool plain_scalar(const Leaf& leaf, PyObject* value, u8* to);
  // An `rm.Ragged` with a row for each step.
  bool read_ragged(const Leaf& leaf, py::object& value, size_t step_count, CallMemory& memory,
                   ColumnInput& input) const;
  void encode_frames(LeadingAxes leading, py::handle mask, size_t step_count, ReadStep& step) const;

  Node root_;
  std::vector<Leaf> leaves_;
  py::object array_type_, ragged_type_;
  py::str values_name_{"values"}, lengths_name_{"lengths"};
  py::object flatten_;
  py::object convert_;
  std::vector<u32> jpeg_columns_;
  py::object encode_;
};

}  // namespace replaymesh::bindings
