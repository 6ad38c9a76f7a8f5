// Groups ops into custom-op domains, caches the domains, and adds them to session options.
#include "onnxruntime/registration.h"

#include <cstdlib>
#include <map>
#include <mutex>

#include "onnxruntime/custom_op.h"

namespace opgraft::ort {
namespace {

using Ops = std::vector<const OpgraftOp*>;

struct Registration {
  std::deque<TypedCustomOp> custom_ops;
  std::vector<Domain*> domains;
};

bool is_at_least(const ApiBase& base, int minor) {
  const std::string version = base.get_version();
  return version.rfind("1.", 0) != 0 || std::strtol(version.c_str() + 2, nullptr, 10) >= minor;
}

void create_domains(Registration& registration, Api api, const ApiBase& base, const Ops& ops) {
  std::map<std::string, std::map<std::string, Ops>> by_domain_and_name;
  for (const OpgraftOp* op : ops) by_domain_and_name[op->domain][op->name].push_back(op);
  for (const auto& [domain_name, by_name] : by_domain_and_name) {
    auto* domain = api.get<Domain*>(kCreateDomain, domain_name.c_str());
    registration.domains.push_back(domain);
    std::deque<TypedCustomOp>& custom_ops = registration.custom_ops;
    const size_t first = custom_ops.size();
    const bool handles_skipped_inputs = is_at_least(base, 32);
    for (const auto& [name, versions] : by_name)
      add_custom_ops(api, versions, handles_skipped_inputs, custom_ops);
    for (size_t i = first; i < custom_ops.size(); ++i) api.call(kAddOp, domain, &custom_ops[i]);
  }
}

// Domains must outlive every session, so they are never released. Sessions with the same ops share
// them.
const Registration& registration_for(Api api, const ApiBase& base, const Ops& ops) {
  static std::mutex mutex;
  static auto* const known =
      new std::map<std::pair<const ApiBase*, Ops>, std::unique_ptr<Registration>>;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<Registration>& entry = (*known)[{&base, ops}];
  if (!entry) {
    auto fresh = std::make_unique<Registration>();
    create_domains(*fresh, api, base, ops);
    entry = std::move(fresh);
  }
  return *entry;
}

}  // namespace

Status* register_ops(SessionOptions* options, const ApiBase* base, const OpgraftOp* const* ops,
                     size_t count, const char* error) noexcept {
  void* const* functions = base->get_api(kApiVersion);
  // If the API is too old, fall back to version 1, which is enough to report the error.
  const Api api(functions ? functions : base->get_api(1), is_at_least(*base, 18));
  return api.catch_as_status([&] {
    if (!functions) fail("opgraft needs ONNX Runtime 1.17 or newer, got ", base->get_version());
    if (error) fail(error);
    for (Domain* domain : registration_for(api, *base, {ops, ops + count}).domains) {
      api.call(kAddDomain, options, domain);
    }
  });
}

}  // namespace opgraft::ort
