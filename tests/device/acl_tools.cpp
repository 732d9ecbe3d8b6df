// ACL: the profiler, the user's allocator, and TDT's channels and queues.
#include "acl.hpp"

CASE(a_profile_has_tasks_steps_and_marks) {
    const std::string directory = scratch("profile");
    uint32_t device = 0, range;
    aclprofConfig *config = aclprofCreateConfig(&device, 1, ACL_AICORE_NONE, nullptr, ACL_PROF_TASK_TIME);
    ACL_REFUSED(aclprofStart(config), PROF_NOT_RUN, "aclprofInit");
    RT(aclprofInit(directory.data(), directory.size())), RT(aclprofStart(config));
    void *stamp = aclprofCreateStamp();
    aclprofStepInfo *steps = aclprofCreateStepInfo();
    const auto named = [&](const char *text) { return RT(aclprofSetStampTraceMessage(stamp, text, uint32_t(strlen(text)))), stamp; };
    RT(aclprofMark(named("a \"mark\""))), RT(aclprofPush(named("pushed"))), RT(aclprofRangeStart(named("range"), &range));
    RT(aclprofGetStepTimestamp(steps, ACL_STEP_START, nullptr));
    launch(nullptr, "nothing");
    RT(aclprofGetStepTimestamp(steps, ACL_STEP_END, nullptr)), RT(sync(nullptr));
    RT(aclprofRangeStop(range)), RT(aclprofPop());
    ACL_REFUSED(aclprofPop(), INVALID_PARAM, "no range");
    aclprofDestroyStamp(stamp), aclprofDestroyStepInfo(steps);
    RT(aclprofStop(config)), RT(aclprofDestroyConfig(config)), RT(aclprofFinalize());
    const std::string profile = read_file(directory + "/PROF_" + std::to_string(getpid()) + ".json");
    for (const char *name : {R"("a \"mark\"")", "\"pushed\"", "\"range\"", "\"step 1 start\"", "\"nothing\"", "\"step 1 end\""})
        CHECK_CONTAINS(profile.c_str(), name);
}

CASE(a_stream_keeps_the_users_allocator) {
    aclrtStream stream = new_stream();
    aclrtAllocatorDesc given = aclrtAllocatorCreateDesc(), kept;
    aclrtAllocatorAllocFunc alloc = [](aclrtAllocator self, size_t) { return self; }, kept_alloc;
    aclrtAllocator object;
    RT(aclrtAllocatorSetObjToDesc(given, &given)), RT(aclrtAllocatorSetAllocFuncToDesc(given, alloc));
    ACL_REFUSED(aclrtAllocatorRegister(stream, given), INVALID_PARAM, "not been set");
    RT(aclrtAllocatorSetFreeFuncToDesc(given, [](aclrtAllocator, aclrtAllocatorBlock) {}));
    RT(aclrtAllocatorSetGetAddrFromBlockFuncToDesc(given, [](aclrtAllocatorBlock block) { return block; }));
    RT(aclrtAllocatorRegister(stream, given));
    RT(aclrtAllocatorGetByStream(stream, &kept, &object, &kept_alloc, nullptr, nullptr, nullptr));
    CHECK(kept == given && object == &given && kept_alloc == alloc);
    RT(aclrtAllocatorUnregister(stream)), RT(aclrtAllocatorDestroyDesc(given));
    ACL_REFUSED(aclrtAllocatorGetByStream(stream, &kept, nullptr, nullptr, nullptr, nullptr, nullptr), INVALID_PARAM, "no allocator");
}

CASE(a_channel_passes_copies_of_tensors_in_order) {
    CHECK(!acltdtCreateChannelWithCapacity(0, "data", 1));
    acltdtChannelHandle *sender = acltdtCreateChannelWithCapacity(0, "data", 2), *receiver = acltdtCreateChannel(0, "data");
    acltdtDataset *sent = acltdtCreateDataset(), *received = acltdtCreateDataset();
    float values[] = {1, 2};
    int64_t dims[] = {1, 2}, seen[2];
    size_t size;
    RT(acltdtAddDataItem(sent, acltdtCreateDataItem(ACL_TENSOR_DATA_TENSOR, dims, 2, ACL_FLOAT, values, sizeof values)));
    REFUSED(acltdtReceiveTensor(receiver, received, 0), QUEUE_EMPTY, "empty");
    RT(acltdtSendTensor(sender, sent, 0)), values[1]++, RT(acltdtSendTensor(sender, sent, 0)), values[1]++;
    REFUSED(acltdtSendTensor(sender, sent, 5), QUEUE_FULL, "full");
    RT(acltdtQueryChannelSize(receiver, &size)), CHECK_EQ(size, 2);
    std::thread blocked([&] { RT(acltdtSendTensor(sender, sent, -1)); });
    for (float want : {2, 3, 4}) {
        RT(acltdtReceiveTensor(receiver, received, -1));
        const acltdtDataItem *item = acltdtGetDataItem(received, 0);
        RT(acltdtGetDimsFromItem(item, seen, 2));
        CHECK(acltdtGetDatasetSize(received) == 1 && seen[1] == 2 && acltdtGetDataTypeFromItem(item) == ACL_FLOAT);
        CHECK(acltdtGetDataSizeFromItem(item) == 8 && static_cast<float *>(acltdtGetDataAddrFromItem(item))[1] == want);
    }
    blocked.join();
    std::thread woken([&] { REFUSED(acltdtReceiveTensor(receiver, received, -1), INVALID_HANDLE, "stopped"); });
    RT(acltdtStopChannel(sender));
    woken.join();
}

CASE(routes_carry_what_enters_a_queue) {
    acltdtQueueAttr *attributes = acltdtCreateQueueAttr();
    uint32_t ids[3], depth = 2, mode = ACL_TDT_QUEUE_ROUTE_QUERY_DST, source;
    RT(acltdtSetQueueAttr(attributes, ACL_TDT_QUEUE_DEPTH_UINT32, 4, &depth));
    for (uint32_t &id : ids) RT(acltdtCreateQueue(attributes, &id));
    acltdtQueueRouteList *routes = acltdtCreateQueueRouteList(), *found = acltdtCreateQueueRouteList();
    acltdtQueueRoute *route = acltdtCreateQueueRoute(ids[1], ids[0]);
    for (uint32_t to : {ids[1], ids[2]}) RT(acltdtAddQueueRoute(routes, acltdtCreateQueueRoute(ids[0], to)));
    RT(acltdtBindQueueRoutes(routes));
    RT(acltdtAddQueueRoute(found, route));
    ACL_REFUSED(acltdtBindQueueRoutes(found), INVALID_PARAM, "circle");

    acltdtQueueRouteQueryInfo *query = acltdtCreateQueueRouteQueryInfo();
    size_t bytes;
    RT(acltdtSetQueueRouteQueryInfo(query, ACL_TDT_QUEUE_ROUTE_QUERY_MODE_ENUM, 4, &mode));
    RT(acltdtSetQueueRouteQueryInfo(query, ACL_TDT_QUEUE_ROUTE_QUERY_DST_ID_UINT32, 4, &ids[2]));
    RT(acltdtQueryQueueRoutes(query, found)), RT(acltdtGetQueueRoute(found, 0, route));
    RT(acltdtGetQueueRouteParam(route, ACL_TDT_QUEUE_ROUTE_SRC_UINT32, 4, &bytes, &source));
    CHECK(acltdtGetQueueRouteNum(found) == 1 && source == ids[0]);

    char text[4];
    for (const char *word : {"one", "two"}) RT(acltdtEnqueueData(ids[0], word, 4, nullptr, 0, 0, 0));
    ACL_REFUSED(acltdtDequeueData(ids[1], text, 3, &bytes, nullptr, 0, 0), INVALID_PARAM, "room for 4");
    RT(acltdtDequeueData(ids[1], text, 4, &bytes, nullptr, 0, 0)), CHECK(!strcmp(text, "one"));
    // The other end is still full, so neither gets it.
    REFUSED(acltdtEnqueueData(ids[0], "six", 4, nullptr, 0, 0, 0), QUEUE_FULL, "full");
    RT(acltdtDequeueData(ids[1], text, 4, &bytes, nullptr, 0, 0)), CHECK(!strcmp(text, "two"));
    REFUSED(acltdtDequeueData(ids[1], text, 4, &bytes, nullptr, 0, 0), QUEUE_EMPTY, "empty");
    RT(acltdtDequeueData(ids[2], text, 4, &bytes, nullptr, 0, 0)), CHECK(!strcmp(text, "one"));
    ACL_REFUSED(acltdtDestroyQueue(ids[0]), INVALID_PARAM, "route");
    RT(acltdtUnbindQueueRoutes(routes)), RT(acltdtDestroyQueue(ids[0]));
    ACL_REFUSED(acltdtDestroyQueue(ids[0]), INVALID_QUEUE_ID, "no queue");
}
