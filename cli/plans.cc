#include "bitwright/detail/arguments.h"
#include "commands.h"
#include "json.h"
#include "text.h"

namespace bitwright::cli {

void plans_command(const Arguments& arguments) {
  if (!arguments.plan.empty()) {
    const PlanInfo info = detail::plan_named(arguments.plan);
    return arguments.json ? Json(info).print() : fmt::print("{}", info.toml);
  }
  if (arguments.json) return Json(plans()).print();
  Table table("ll");
  for (const PlanInfo& info : plans()) table.add({info.name, info.description});
  table.print();
}

}  // namespace bitwright::cli
