// The subcommands. main.cc parses the command line into these records; each subcommand has its own file.
#pragma once

#include <string>

#include "bitwright/bitwright.h"
#include "bitwright/detail/cluster.h"

namespace bitwright::cli {

/// Each subcommand reads the fields that its options fill.
struct Arguments {
  std::string model;
  std::string other;
  std::string output;
  std::string plan;
  std::string target;
  std::string input;
  std::string calib;
  std::string eval;
  std::string report;
  std::string checkpoint;
  std::vector<Budget> budget;
  std::string minimize;
  std::string save_plan;
  detail::Cluster* cluster = nullptr;  ///< set by `quantize_on_ranks`
  std::string save;
  std::string baseline;
  ImageOptions images;
  int threads = 0;
  std::uint64_t memory_limit = 0;
  bool profile = false;
  bool json = false;
};

void quantize_command(const Arguments& arguments);
void run_command(const Arguments& arguments);
void compare_command(const Arguments& arguments);
void bench_command(const Arguments& arguments);
void inspect_command(const Arguments& arguments);
void plans_command(const Arguments& arguments);
void formats_command(const Arguments& arguments);

}  // namespace bitwright::cli
