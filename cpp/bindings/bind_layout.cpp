#include "bindings/python.hpp"
#include "store/layout.hpp"

namespace replaymesh::bindings {

namespace {

using namespace py::literals;
using Name = const std::string&;
using MaybeColumn = std::optional<u32>;

NumberType number_type(Name kind, u32 bytes) {
  return {enum_named<NumberKind>(kind, {"opaque", "signed", "unsigned", "float", "bfloat"}), bytes};
}

Cell make_cell(Name storage, u32 bytes, Name number, u32 number_bytes, bool is_truncated,
               u32 image_row_bytes) {
  return {
      .storage = enum_named<Storage>(storage, {"flag", "inline", "blob", "compressed", "variable"}),
      .bytes = bytes,
      .number = number_type(number, number_bytes),
      .flag = is_truncated ? kTruncated : kTerminated,
      .image_row_bytes = image_row_bytes};
}

Column make_column(Name role, u32 cell, bool reads_following_row, bool from_last_step,
                   bool first_step_only, u32 stack, Name number, u32 number_bytes) {
  return {.role = enum_named<Role>(role, {"copy", "reward_sum", "discount", "lambda_return"}),
          .cell = cell,
          .reads_following_row = reads_following_row,
          .from_last_step = from_last_step,
          .first_step_only = first_step_only,
          .stack = stack,
          .number = number_type(number, number_bytes)};
}

ItemRules make_rules(Name item, u32 span, u32 stride, Name boundary, double gamma, double td_lambda,
                     bool advantage_priority, MaybeColumn reward, MaybeColumn value,
                     MaybeColumn next_value, MaybeColumn policy_version, MaybeColumn done) {
  return {.kind = enum_named<ItemKind>(item, {"step", "sequence", "episode"}),
          .span = span,
          .stride = stride,
          .boundary = enum_named<Boundary>(boundary, {"pad", "drop", "cross"}),
          .gamma = gamma,
          .td_lambda = td_lambda,
          .advantage_priority = advantage_priority,
          .reward = reward,
          .value = value,
          .next_value = next_value,
          .policy_version = policy_version,
          .done = done};
}

}  // namespace

void bind_layout(py::module_& module) {
  py::class_<Cell>(module, "Cell")
      .def(py::init(&make_cell), "storage"_a, "bytes"_a, "number"_a, "number_bytes"_a,
           "is_truncated"_a, "image_row_bytes"_a);
  py::class_<Column>(module, "Column")
      .def(py::init(&make_column), "role"_a, "cell"_a, "reads_following_row"_a, "from_last_step"_a,
           "first_step_only"_a, "stack"_a, "number"_a, "number_bytes"_a);
  py::class_<ItemRules>(module, "ItemRules")
      .def(py::init(&make_rules), "item"_a, "span"_a, "stride"_a, "boundary"_a, "gamma"_a,
           "td_lambda"_a, "advantage_priority"_a, "reward"_a, "value"_a, "next_value"_a,
           "policy_version"_a, "done"_a);
  py::class_<Layout, std::shared_ptr<Layout>>(module, "Layout")
      .def(py::init<std::vector<Cell>, std::vector<Column>, ItemRules>())
      .def_readonly("repeated_rows", &Layout::repeated_rows);
}

}  // namespace replaymesh::bindings
