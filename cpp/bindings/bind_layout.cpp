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

Cell make_cell(Name storage, u32 bytes, Name number, u32 number_bytes, Name flag,
               u32 image_row_bytes) {
  constexpr u8 kBits[] = {0, kTerminated, kTruncated, kTerminated | kTruncated};
  return {
      .storage = enum_named<Storage>(storage, {"flag", "inline", "blob", "compressed", "variable"}),
      .bytes = bytes,
      .number = number_type(number, number_bytes),
      .flag = kBits[enum_named<int>(flag, {"", "terminated", "truncated", "done"})],
      .image_row_bytes = image_row_bytes};
}

Column make_column(Name role, u32 cell, bool reads_following_row, bool from_last_step,
                   bool first_step_only, u32 stack, Name number, u32 number_bytes) {
  return {.role = enum_named<Role>(role, {"copy", "sum", "discount", "lambda_return"}),
          .cell = cell,
          .reads_following_row = reads_following_row,
          .from_last_step = from_last_step,
          .first_step_only = first_step_only,
          .stack = stack,
          .number = number_type(number, number_bytes)};
}

// (column, index)
using Place = std::pair<u32, u32>;
using MaybePlace = std::optional<Place>;
using Agent = std::pair<std::array<MaybePlace, 3>, std::array<bool, 3>>;

EndRules make_end_rules(
    const std::vector<Agent>& agents, bool done_ends_all,
    const std::vector<std::tuple<std::string, double, std::vector<Place>>>& marks,
    std::optional<u32> continuous_cell) {
  const auto element = [](const MaybePlace& place) -> std::optional<Element> {
    if (!place) return std::nullopt;
    return Element{place->first, place->second};
  };
  EndRules rules{{}, done_ends_all, {}, continuous_cell};
  for (const auto& [flags, is_shared] : agents) {
    rules.agents.push_back({element(flags[0]), element(flags[1]), element(flags[2]), is_shared});
  }
  for (const auto& [name, value, places] : marks) {
    const auto kind = enum_named<EndMark::Kind>(
        name, {"last_step", "time_limit", "mask", "first_step", "episode_id"});
    rules.marks.push_back({kind, value, {}});
    for (const Place& place : places) rules.marks.back().elements.push_back(*element(place));
  }
  return rules;
}

ItemRules make_rules(Name item, u32 span, u32 stride, Name boundary, double gamma, double td_lambda,
                     bool advantage_priority, MaybeColumn reward, MaybeColumn value,
                     MaybeColumn next_value, MaybeColumn policy_version, EndRules ends) {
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
          .ends = std::move(ends)};
}

}  // namespace

void bind_layout(py::module_& module) {
  py::class_<Cell>(module, "Cell")
      .def(py::init(&make_cell), "storage"_a, "bytes"_a, "number"_a, "number_bytes"_a, "flag"_a,
           "image_row_bytes"_a);
  py::class_<Column>(module, "Column")
      .def(py::init(&make_column), "role"_a, "cell"_a, "reads_following_row"_a, "from_last_step"_a,
           "first_step_only"_a, "stack"_a, "number"_a, "number_bytes"_a);
  py::class_<EndRules>(module, "EndRules")
      .def(py::init(&make_end_rules), "agents"_a, "done_ends_all"_a, "marks"_a,
           "continuous_cell"_a);
  py::class_<ItemRules>(module, "ItemRules")
      .def(py::init(&make_rules), "item"_a, "span"_a, "stride"_a, "boundary"_a, "gamma"_a,
           "td_lambda"_a, "advantage_priority"_a, "reward"_a, "value"_a, "next_value"_a,
           "policy_version"_a, "ends"_a);
  py::class_<Layout, std::shared_ptr<Layout>>(module, "Layout")
      .def(py::init<std::vector<Cell>, std::vector<Column>, ItemRules>())
      .def_readonly("repeated_rows", &Layout::repeated_rows);
}

}  // namespace replaymesh::bindings
