// Files in $KVFUSE_CACHE, by default ~/.cache/kvfuse, which processes may share.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace kvfuse::gpu {

std::filesystem::path cache_folder();
std::string digest(const std::string& bytes);

// Returns whether it could. Another process sees the whole file or none of it.
bool write_file(const std::filesystem::path& path, const std::string& bytes);

// An entry ends in a checksum of its key and its contents. A damaged one reads as none.
bool write_entry(const std::filesystem::path& path, const std::string& key,
                 const std::string& contents);
std::optional<std::string> read_entry(const std::filesystem::path& path, const std::string& key);

}  // namespace kvfuse::gpu
