// distworker: the HCCL store as the plug-in that CANN 9's GraphEngine loads. Compile a file of
//
//   #include <distworker/ge/hccl_plugin.hpp>
//   DISTWORKER_EXPORT_HCCL_STORE
//
// with GraphEngine's own include paths and flags, and link it to libhccl.so as libhcom_executor.so.
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdlib>
#include <map>
#include <memory>
#include <string>

#include "hccl_store.hpp"

namespace distworker {

/// GraphEngine calls it from one thread at a time.
class GeHcclPlugin {
  public:
    using Options = std::map<std::string, std::string>;
    using Stores = std::map<std::string, std::shared_ptr<::ge::OpsKernelInfoStore>>;

    /// Joins the other ranks of the rank table, as the world group. Without a table, only tasks that
    /// bring their own communicator can be loaded.
    ::ge::Status initialize(const Options &options) {
        if (store_) return ge_detail::kOk;
        auto store = std::make_shared<GeHcclStore>();
        const std::string table = setting(options, "ge.exec.rankTableFile", "RANK_TABLE_FILE");
        if (!table.empty()) {
            const std::string rank = setting(options, "ge.exec.rankId", "RANK_ID");
            if (rank.empty() || rank.size() > 9 || rank.find_first_not_of("0123456789") != std::string::npos)
                return fail(ge_detail::kBadArgument, "ge.exec.rankId, or else RANK_ID, is \"" + rank + "\", which is no rank");
            if (const HcclResult result = HcclCommInitClusterInfo(table.c_str(), static_cast<uint32_t>(std::stoul(rank)), &world_))
                return fail(result, "libhccl.so refused the rank table " + table);
            store->add_group("hccl_world_group", world_);
        }
        store_ = store;
        return ge_detail::kOk;
    }

    void add_stores(Stores &stores) const {
        if (store_) stores["ops_kernel_info_hccl"] = store_;
    }

    ::ge::Status finalize() {
        if (store_) store_->Finalize();
        store_.reset();
        HcclComm world = world_;
        world_ = nullptr;
        return world ? static_cast<::ge::Status>(HcclCommDestroy(world)) : ::ge::Status(ge_detail::kOk);
    }

  private:
    static std::string setting(const Options &options, const char *option, const char *variable) {
        const auto given = options.find(option);
        const char *text = given != options.end() && !given->second.empty() ? given->second.c_str() : std::getenv(variable);
        return text ? text : "";
    }

    static ::ge::Status fail(uint32_t result, const std::string &why) {
#ifdef GELOGE
        GELOGE(::ge::FAILED, "HCCL plug-in: %s", why.c_str());
#endif
        return ge_detail::fail(result, why);
    }

    std::shared_ptr<GeHcclStore> store_;
    HcclComm world_ = nullptr;
};

}  // namespace distworker

/// Defines the three functions that GraphEngine looks up. Write it once, outside any namespace.
#define DISTWORKER_EXPORT_HCCL_STORE                                                                              \
    static ::distworker::GeHcclPlugin distworker_hccl_plugin;                                                     \
    extern "C" {                                                                                                  \
    __attribute__((visibility("default"))) ::ge::Status Initialize(::distworker::GeHcclPlugin::Options &options) { \
        return distworker_hccl_plugin.initialize(options);                                                        \
    }                                                                                                             \
    __attribute__((visibility("default"))) void GetOpsKernelInfoStores(::distworker::GeHcclPlugin::Stores &stores) { \
        distworker_hccl_plugin.add_stores(stores);                                                                \
    }                                                                                                             \
    __attribute__((visibility("default"))) ::ge::Status Finalize() { return distworker_hccl_plugin.finalize(); }  \
    }
