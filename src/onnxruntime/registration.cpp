#include "onnxruntime/registration.h"

#include <cstdlib>
#include <map>
#include <mutex>

#include "onnxruntime/custom_op.h"

namespace opgraft::ort {
namespace {

using Ops = std::vector<const OpgraftOp*>;

struct Registration {
  std::deque<OpRow> rows;
  std::vector<Domain*> domains;
};

bool is_at_least(const ApiBase& base, int minor) {
  const std::string version = base.get_version();
  return version.rfind("1.", 0) != 0 || std::strtol(version.c_str() + 2, nullptr, 10) >= minor;
}

void fill(Registration& registration, Api api, const ApiBase& base, const Ops& ops) {
  std::map<std::string, std::map<std::string, Ops>> by_domain_and_name;
  for (const OpgraftOp* op : ops) by_domain_and_name[op->domain][op->name].push_back(op);
  for (const auto& [domain_name, by_name] : by_domain_and_name) {
    auto* domain = api.get<Domain*>(kCreateDomain, domain_name.c_str());
    registration.domains.push_back(domain);
    std::deque<OpRow>& rows = registration.rows;
    const size_t first = rows.size();
    const bool survives_gaps = is_at_least(base, 32);
    for (const auto& [name, versions] : by_name) add_rows(api, versions, survives_gaps, rows);
    for (size_t i = first; i < rows.size(); ++i) api.call(kAddOp, domain, &rows[i]);
  }
}

// Domains must outlive every session, so they are never released, and are shared where they can be.
const Registration& registration_for(Api api, const ApiBase& base, const Ops& ops) {
  static std::mutex mutex;
  static auto* const known =
      new std::map<std::pair<const ApiBase*, Ops>, std::unique_ptr<Registration>>;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<Registration>& entry = (*known)[{&base, ops}];
  if (!entry) {
    auto fresh = std::make_unique<Registration>();
    fill(*fresh, api, base, ops);
    entry = std::move(fresh);
  }
  return *entry;
}

}  // namespace

Status* register_ops(SessionOptions* options, const ApiBase* base, const OpgraftOp* const* ops,
                     size_t count, const char* error) noexcept {
  void* const* functions = base->get_api(kApiVersion);
  // Every version of the API can make a status.
  const Api api(functions ? functions : base->get_api(1), is_at_least(*base, 18));
  return api.status_of([&] {
    if (!functions) fail("opgraft needs ONNX Runtime 1.17 or newer, got ", base->get_version());
    if (error) fail(error);
    for (Domain* domain : registration_for(api, *base, {ops, ops + count}).domains) {
      api.call(kAddDomain, options, domain);
    }
  });
}

}  // namespace opgraft::ort
