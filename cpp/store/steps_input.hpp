// Steps as a writer is given them: column by column, in the caller's memory.
#pragma once

#include "store/bytes.hpp"

namespace replaymesh {

// One column's values for several steps, end to end.
struct ColumnInput {
  // Null for an optional field that is absent.
  const u8* data = nullptr;
  // For a variable cell: where each step's value starts in `data`, and where the last one ends.
  const i64* offsets = nullptr;
  // If only some steps have the field: 1 for each of those. The others have zeros in `data`.
  const u8* present = nullptr;
};

// `times` steps of every stream, time-major.
struct StepsInput {
  std::span<const ColumnInput> columns;
  size_t times = 1;
  // Either may be null. Otherwise they have an entry for each step.
  const double* priorities = nullptr;
  const u8* mask = nullptr;
  // For several groups at once: 1 for each time that is the last of one.
  const u8* group_ends = nullptr;

  bool ends_group(size_t time) const { return group_ends && group_ends[time]; }
};

}  // namespace replaymesh
