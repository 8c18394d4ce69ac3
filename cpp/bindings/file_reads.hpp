// Reads many stretches of files at once, so that the disk has a deep queue.
#pragma once

#include <string>
#include <vector>

#include "store/bytes.hpp"

namespace replaymesh::bindings {

// `size` bytes from `offset` of the file at `paths[path]` belong at `at`.
struct FileRange {
  u64 at;
  u64 size;
  u64 path;
  u64 offset;
};

// Both take ranges in order of path and offset.

// Sets a path's entry in `errors` to errno. What lies beyond a file's end is read as zeros.
void read_cached(const std::vector<std::string>& paths, std::span<const FileRange> ranges, u8* out,
                 std::vector<int>& errors);
// Past the page cache. Filling and emptying that takes half of a shard's time when it is far
// smaller than the files. False if anything fails, also where the system has no such reads.
bool read_directly(const std::vector<std::string>& paths, std::span<const FileRange> ranges,
                   u8* out);

}  // namespace replaymesh::bindings
