// Each call of libhccl.so. tests/collective has the arithmetic.
#include "ranks.hpp"

constexpr HcclDataType INT = HCCL_DATA_TYPE_INT32;

static_assert(sizeof(HcclRootInfo) == 4108 && sizeof(HcclCommConfig) == 2248 && offsetof(HcclCommConfig, hcclCommName) == 32);
static_assert(sizeof(HcclSendRecvItem) == 32 && offsetof(HcclSendRecvItem, dataType) == 24);
static_assert(HCCL_E_TIMEOUT == 9 && HCCL_E_SUSPENDING == 22 && HCCL_DATA_TYPE_INT128 == 12 && HCCL_REDUCE_MIN == 3);

CASE(every_collective) {
    two_ranks([](Rank r) {
        using V = std::vector<int>;
        int base = 10 * r.id, *in = r.upload({base + 1, base + 2, base + 3, base + 4}), *out = r.upload({0, 0, 0, 0, 0});
        auto gives = [&](V first, V second) { return r.has(out, r.id ? second : first); };
        HCCL_OK(HcclAllReduce(in, out, 4, INT, HCCL_REDUCE_SUM, r.comm, r.stream));
        CHECK(r.has(out, {12, 14, 16, 18}));
        HCCL_OK(HcclReduce(in, r.id ? out : nullptr, 2, INT, HCCL_REDUCE_PROD, 1, r.comm, r.stream));
        CHECK(gives({12, 14}, {11, 24}));
        HCCL_OK(HcclBroadcast(out, 2, INT, 1, r.comm, r.stream));
        CHECK(r.has(out, {11, 24}));
        HCCL_OK(HcclReduceScatter(in, out, 2, INT, HCCL_REDUCE_MIN, r.comm, r.stream));
        CHECK(gives({1, 2}, {3, 4}));
        HCCL_OK(HcclAllGather(in, out, 2, INT, r.comm, r.stream));
        CHECK(r.has(out, {1, 2, 11, 12}));
        HCCL_OK(HcclScatter(r.id ? in : nullptr, out, 2, INT, 1, r.comm, r.stream));
        CHECK(gives({11, 12}, {13, 14}));
        HCCL_OK(HcclAlltoAll(in, 2, INT, out, 2, INT, r.comm, r.stream));
        CHECK(gives({1, 2, 11, 12}, {3, 4, 13, 14}));
        HCCL_OK(HcclBarrier(r.comm, r.stream));

        uint64_t counts[] = {1, 3}, offsets[] = {3, 0}, matrix[] = {1, 3, 2, 0};
        HCCL_OK(HcclAllGatherV(in, counts[r.id], out, counts, offsets, INT, r.comm, r.stream));
        CHECK(r.has(out, {11, 12, 13, 1}));
        HCCL_OK(HcclReduceScatterV(in, counts, offsets, out, counts[r.id], INT, HCCL_REDUCE_MAX, r.comm, r.stream));
        CHECK(gives({14}, {11, 12, 13}));
        HCCL_OK(HcclAlltoAllVC(in, matrix, INT, out, INT, r.comm, r.stream));
        CHECK(gives({1, 11, 12}, {2, 3, 4}));
        uint64_t column[] = {matrix[r.id], matrix[2 + r.id]}, from[] = {0, 1}, to[] = {2, 0};
        HCCL_OK(HcclAlltoAllV(in, matrix + 2 * r.id, from, INT, out, column, to, INT, r.comm, r.stream));
        CHECK(gives({11, 12, 1}, {2, 3, 2, 3, 4}));

        HcclSendRecvItem swap[] = {{HCCL_SEND, in, 2, INT, 1 - r.id}, {HCCL_RECV, out, 2, INT, 1 - r.id}};
        HCCL_OK(HcclBatchSendRecv(swap, 2, r.comm, r.stream));
        CHECK(gives({11, 12}, {1, 2}));
        // Both send first, on another stream.
        HCCL_OK(HcclSend(in + 3, 1, INT, 1 - r.id, r.comm, nullptr));
        HCCL_OK(HcclRecv(out, 1, INT, 1 - r.id, r.comm, r.stream));
        CHECK(gives({14}, {4}));
        HCCL_OK(rtStreamSynchronize(nullptr));
    });
}

template <class T> static void check_max(Rank r, HcclDataType type, T first, T second, T larger) {
    T values[2] = {r.id ? second : first, r.id ? first : second};
    HCCL_OK(HcclAllReduce(values, values, 2, type, HCCL_REDUCE_MAX, r.comm, r.stream));
    HCCL_OK(rtStreamSynchronize(r.stream));
    CHECK(values[0] == larger && values[1] == larger);
}

CASE(every_type) {
    two_ranks([](Rank r) {
        check_max<int8_t>(r, HCCL_DATA_TYPE_INT8, -1, 2, 2), check_max<uint8_t>(r, HCCL_DATA_TYPE_UINT8, -2, 1, -2);
        check_max<int16_t>(r, HCCL_DATA_TYPE_INT16, -1, 2, 2), check_max<uint16_t>(r, HCCL_DATA_TYPE_UINT16, -2, 1, -2);
        check_max<int32_t>(r, INT, -1, 2, 2), check_max<uint32_t>(r, HCCL_DATA_TYPE_UINT32, -2, 1, -2);
        check_max<int64_t>(r, HCCL_DATA_TYPE_INT64, -1, 2, 2), check_max<uint64_t>(r, HCCL_DATA_TYPE_UINT64, -2, 1, -2);
        check_max<__int128>(r, HCCL_DATA_TYPE_INT128, -1, __int128(1) << 63, __int128(1) << 63);
        check_max<float>(r, HCCL_DATA_TYPE_FP32, -1, -2, -1), check_max<double>(r, HCCL_DATA_TYPE_FP64, -1, -2, -1);
        check_max<uint16_t>(r, HCCL_DATA_TYPE_FP16, 0xFD00, 1, 0x7E00), check_max<uint16_t>(r, HCCL_DATA_TYPE_BFP16, 0xFFC1, 1, 0x7FC0);
    });
}

CASE(bad_calls_and_disagreements_are_explained) {
    two_ranks([](Rank r) {
        int *x = r.upload({1, 2});
        HCCL_FAILS(HcclBroadcast(nullptr, 1, INT, 0, r.comm, r.stream), HCCL_E_PTR, "null");
        HCCL_FAILS(HcclBroadcast(x, 1, INT, 2, r.comm, r.stream), HCCL_E_PARA, "`root` is 2");
        HCCL_FAILS(HcclBroadcast(x, 1, HCCL_DATA_TYPE_RESERVED, 0, r.comm, r.stream), HCCL_E_PARA, "no HcclDataType");
        HCCL_FAILS(HcclSend(x, 1, INT, 2, r.comm, r.stream), HCCL_E_PARA, "the peer is 2");
        HCCL_FAILS(HcclAllReduce(x, x, 1, HCCL_DATA_TYPE_HIF8, HCCL_REDUCE_SUM, r.comm, r.stream), HCCL_E_NOT_SUPPORT, "8 bits");
        CHECK_EQ(HcclBroadcast(x, 1 << 20, INT, 0, r.comm, r.stream), HCCL_E_PARA);
        CHECK_EQ(HcclCommUnsetMemoryRange(r.comm, x), HCCL_E_NOT_SUPPORT);

        HCCL_OK(HcclBroadcast(x, 1 + r.id, INT, 0, r.comm, r.stream));
        HCCL_FAILS(rtStreamSynchronize(r.stream), ACL_ERROR_RT_PARAM_INVALID, "count: rank 0 has 1 and rank 1 has 2");
        HcclResult error;
        HCCL_OK(HcclGetCommAsyncError(r.comm, &error));
        CHECK_EQ(error, HCCL_E_PARA);
        HCCL_OK(HcclCommDestroy(r.comm));
        HCCL_FAILS(HcclBarrier(r.comm, r.stream), HCCL_E_PARA, "no live communicator");
    });
}

CASE(a_bad_call_fails_the_peers_in_its_place_on_the_stream) {
    two_ranks([](Rank r) {
        int *x = r.upload({1});
        auto sum = [&](int *buffer, rtStream_t stream) { return HcclAllReduce(buffer, buffer, 1, INT, HCCL_REDUCE_SUM, r.comm, stream); };
        auto peer_gets = [&](const char *text) { HCCL_FAILS(rtStreamSynchronize(r.stream), ACL_ERROR_RT_PARAM_INVALID, text); };
        if (r.id == 0) HCCL_FAILS(sum(x, &r), HCCL_E_RUNTIME, "stream");
        else HCCL_OK(sum(x, r.stream)), peer_gets("rank 0 made a bad call");

        HCCL_OK(sum(x, r.stream));
        if (r.id == 0) HCCL_FAILS(sum(nullptr, r.stream), HCCL_E_PTR, "null");
        else HCCL_OK(sum(x, r.stream)), peer_gets("`sendBuf` is null");
        HCCL_OK(sum(x, r.stream));
        CHECK(r.has(x, {4}));

        if (r.id == 0) HCCL_FAILS(HcclSend(x, 1, INT, 7, r.comm, r.stream), HCCL_E_PARA, "the peer is 7");
        else HCCL_OK(HcclRecv(x, 1, INT, 0, r.comm, r.stream)), peer_gets("the peer is 7");
        HCCL_OK(sum(x, r.stream));
        CHECK(r.has(x, {8}));
    });
}

CASE(a_rank_whose_buffer_is_gone_fails_its_peers_and_stays_in_step) {
    two_ranks([](Rank r) {
        int *doomed = r.upload({1, 2}), *x = r.upload({1, 2});
        HCCL_OK(HcclBarrier(r.comm, r.stream) || rtStreamSynchronize(r.stream));
        if (r.id == 0) {
            rtModel_t model;
            rtStream_t bound;
            HCCL_OK(rtModelCreate(&model, 0) || rtStreamCreateWithFlags(&bound, 0, RT_STREAM_PERSISTENT));
            HCCL_OK(rtModelBindStream(model, bound, RT_HEAD_STREAM));
            HCCL_OK(HcclAllReduce(doomed, doomed, 2, INT, HCCL_REDUCE_SUM, r.comm, bound));
            HCCL_OK(rtModelLoadComplete(model) || rtFree(doomed) || rtModelExecute(model, r.stream, 0));
            HCCL_FAILS(rtStreamSynchronize(r.stream), ACL_ERROR_RT_MODEL_EXECUTE, "was it freed?");
        } else {
            HCCL_OK(HcclAllReduce(doomed, doomed, 2, INT, HCCL_REDUCE_SUM, r.comm, r.stream));
            HCCL_FAILS(rtStreamSynchronize(r.stream), ACL_ERROR_RT_PARAM_INVALID, "rank 0 made a bad call");
        }
        HCCL_OK(HcclAllReduce(x, x, 2, INT, HCCL_REDUCE_SUM, r.comm, r.stream));
        CHECK(r.has(x, {2, 4}));
    });
}

CASE(a_missing_rank_is_named_and_a_wait_can_be_stopped) {
    on_device([] {
        int32_t devices[] = {0, 1, 1};
        HcclComm patient[2], hasty[3];
        HCCL_FAILS(HcclCommInitAll(3, devices, hasty), HCCL_E_PARA, "device 1 is listed twice");
        HCCL_OK(HcclCommInitAll(2, devices, patient));
        setenv("HCCL_EXEC_TIMEOUT", "0.05", 1);
        HCCL_OK(HcclCommInitAll(2, devices, hasty));
        rtStream_t stream;
        HCCL_OK(rtSetDevice(0) || rtStreamCreate(&stream, 0) || HcclBarrier(patient[0], stream));
        HCCL_OK(HcclBarrier(hasty[0], nullptr));
        HCCL_FAILS(rtStreamSynchronize(nullptr), ACL_ERROR_RT_INTERNAL_ERROR, "50 ms in its barrier for rank 1");
        HCCL_OK(rtStreamDestroyForce(stream));
    });
}
