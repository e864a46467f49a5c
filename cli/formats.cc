#include "commands.h"
#include "json.h"
#include "text.h"

namespace bitwright::cli {

void formats_command(const Arguments& arguments) {
  if (arguments.json) return Json(formats()).print();
  Table table("lrl");
  table.add({"format", "bits"});
  for (const FormatInfo& info : formats())
    table.add({info.name, fmt::format("{:g}", info.bits), info.description});
  table.print();
}

}  // namespace bitwright::cli
