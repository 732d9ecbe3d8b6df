/// Calls the macro `$each` with the names of ACL's calls. `libruntime.so` makes a table of them, and
/// `libascendcl.so` an export for each.
#[macro_export]
macro_rules! for_each_acl_call {
    ($each:ident) => {
        $each! {
            aclDataTypeSize aclFinalize aclFinalizeReference aclFloat16ToFloat aclFloatToFloat16
            aclGetCannAttribute aclGetCannAttributeList aclGetDeviceCapability aclGetRecentErrMsg
            aclInit aclmdlRIAddCondTask aclmdlRIBindStream aclmdlRIBuildBegin aclmdlRIBuildEnd
            aclmdlRICaptureBegin aclmdlRICaptureEnd aclmdlRICaptureGetInfo
            aclmdlRICaptureTaskGrpBegin aclmdlRICaptureTaskGrpEnd aclmdlRICaptureTaskUpdateBegin
            aclmdlRICaptureTaskUpdateEnd aclmdlRICaptureThreadExchangeMode
            aclmdlRICaptureToModelRIBegin aclmdlRICondHandleCreate aclmdlRICondHandleGetCondPtr
            aclmdlRIDestroy aclmdlRIEndTask aclmdlRIExecuteAsync aclmdlRIGetId aclmdlRIUnbindStream
            aclprofCreateConfig aclprofCreateStamp aclprofCreateStepInfo aclprofDestroyConfig
            aclprofDestroyStamp aclprofDestroyStepInfo aclprofFinalize aclprofGetStepTimestamp
            aclprofInit aclprofMark aclprofPop aclprofPush aclprofRangeStart aclprofRangeStop
            aclprofSetConfig aclprofSetStampTraceMessage aclprofStart aclprofStop aclrtActiveStream
            aclrtAllocatorCreateDesc aclrtAllocatorDestroyDesc aclrtAllocatorGetByStream
            aclrtAllocatorRegister aclrtAllocatorSetAllocAdviseFuncToDesc
            aclrtAllocatorSetAllocFuncToDesc aclrtAllocatorSetFreeFuncToDesc
            aclrtAllocatorSetGetAddrFromBlockFuncToDesc aclrtAllocatorSetObjToDesc
            aclrtAllocatorUnregister aclrtCheckArchCompatibility aclrtCreateContext aclrtCreateEvent
            aclrtCreateEventExWithFlag aclrtCreateEventWithFlag aclrtCreateLabel
            aclrtCreateLabelList aclrtCreateNotify aclrtCreateStream aclrtCreateStreamConfigHandle
            aclrtCreateStreamV2 aclrtCreateStreamWithConfig aclrtCtxGetCurrentDefaultStream
            aclrtCtxGetSysParamOpt aclrtCtxSetSysParamOpt aclrtDestroyContext aclrtDestroyEvent
            aclrtDestroyLabel aclrtDestroyLabelList aclrtDestroyNotify aclrtDestroyStream
            aclrtDestroyStreamConfigHandle aclrtDestroyStreamForce aclrtDeviceCanAccessPeer
            aclrtDeviceDisablePeerAccess aclrtDeviceEnablePeerAccess aclrtDeviceGetBareTgid
            aclrtDeviceGetStreamPriorityRange aclrtDeviceGetUuid aclrtDevicePeerAccessStatus
            aclrtDeviceTaskAbort aclrtEventElapsedTime aclrtEventGetTimestamp aclrtFree
            aclrtFreeHost aclrtFreePhysical aclrtGetArgsFromExceptionInfo aclrtGetCurrentContext
            aclrtGetDevice aclrtGetDeviceCapability aclrtGetDeviceCount
            aclrtGetDeviceIdFromExceptionInfo aclrtGetDeviceInfo aclrtGetDeviceResLimit
            aclrtGetDeviceSatMode aclrtGetDeviceUtilizationRate aclrtGetErrorCodeFromExceptionInfo
            aclrtGetErrorVerbose aclrtGetLastError aclrtGetLogicDevIdByUserDevId aclrtGetMemInfo
            aclrtGetOverflowStatus aclrtGetPrimaryCtxState aclrtGetResInCurrentThread
            aclrtGetRunMode aclrtGetSocName aclrtGetStreamAttribute
            aclrtGetStreamIdFromExceptionInfo aclrtGetStreamOverflowSwitch aclrtGetStreamResLimit
            aclrtGetTaskIdFromExceptionInfo aclrtGetThreadIdFromExceptionInfo
            aclrtHostGetDevicePointer aclrtHostRegister aclrtHostRegisterV2 aclrtHostUnregister
            aclrtIpcGetEventHandle aclrtIpcMemClose aclrtIpcMemGetExportKey aclrtIpcMemImportByKey
            aclrtIpcMemSetImportPid aclrtIpcOpenEventHandle aclrtLaunchCallback aclrtLaunchHostFunc
            aclrtMalloc aclrtMallocAlign32 aclrtMallocHost aclrtMallocHostWithCfg
            aclrtMallocPhysical aclrtMallocWithCfg aclrtMapMem aclrtMemAllocManaged
            aclrtMemExportToShareableHandle aclrtMemGetAllocationGranularity
            aclrtMemImportFromShareableHandle aclrtMemSetAccess aclrtMemSetPidToShareableHandle
            aclrtMemcpy aclrtMemcpy2d aclrtMemcpy2dAsync aclrtMemcpyAsync
            aclrtMemcpyAsyncWithCondition aclrtMemcpyBatch aclrtMemcpyBatchAsync aclrtMemset
            aclrtMemsetAsync aclrtPeekAtLastError aclrtPointerGetAttributes aclrtProcessReport
            aclrtQueryDeviceStatus aclrtQueryEvent aclrtQueryEventStatus aclrtQueryEventWaitStatus
            aclrtRandomNumAsync aclrtRecordEvent aclrtRecordEventWithFlag aclrtRecordNotify
            aclrtReduceAsync aclrtRegStreamStateCallback aclrtReleaseMemAddress
            aclrtReserveMemAddress aclrtResetDevice aclrtResetDeviceForce aclrtResetDeviceResLimit
            aclrtResetEvent aclrtResetOverflowStatus aclrtResetStreamResLimit aclrtSetCurrentContext
            aclrtSetDevice aclrtSetDeviceResLimit aclrtSetDeviceSatMode
            aclrtSetExceptionInfoCallback aclrtSetLabel aclrtSetOpExecuteTimeOut
            aclrtSetOpExecuteTimeOutV2 aclrtSetOpWaitTimeout aclrtSetStreamAttribute
            aclrtSetStreamConfigOpt aclrtSetStreamFailureMode aclrtSetStreamOverflowSwitch
            aclrtSetStreamResLimit aclrtStreamAbort aclrtStreamGetFlags aclrtStreamGetId
            aclrtStreamGetPriority aclrtStreamQuery aclrtStreamStop aclrtStreamWaitEvent
            aclrtStreamWaitEventWithFlag aclrtSubscribeReport aclrtSwitchLabelByIndex
            aclrtSwitchStream aclrtSynchronizeDevice aclrtSynchronizeDeviceWithTimeout
            aclrtSynchronizeEvent aclrtSynchronizeEventWithTimeout aclrtSynchronizeStream
            aclrtSynchronizeStreamWithTimeout aclrtUnSubscribeReport aclrtUnmapMem
            aclrtUnuseStreamResInCurrentThread aclrtUseStreamResInCurrentThread aclrtValueWait
            aclrtValueWrite aclrtWaitAndResetNotify aclsysGetCANNVersion aclsysGetVersionNum
            aclsysGetVersionStr acltdtAddDataItem acltdtAddQueueRoute acltdtBindQueueRoutes
            acltdtCleanChannel acltdtCreateChannel acltdtCreateChannelWithCapacity
            acltdtCreateDataItem acltdtCreateDataset acltdtCreateQueue acltdtCreateQueueAttr
            acltdtCreateQueueRoute acltdtCreateQueueRouteList acltdtCreateQueueRouteQueryInfo
            acltdtDequeueData acltdtDestroyChannel acltdtDestroyDataItem acltdtDestroyDataset
            acltdtDestroyQueue acltdtDestroyQueueAttr acltdtDestroyQueueRoute
            acltdtDestroyQueueRouteList acltdtDestroyQueueRouteQueryInfo acltdtEnqueueData
            acltdtGetDataAddrFromItem acltdtGetDataItem acltdtGetDataSizeFromItem
            acltdtGetDataTypeFromItem acltdtGetDatasetName acltdtGetDatasetSize
            acltdtGetDimNumFromItem acltdtGetDimsFromItem acltdtGetQueueAttr acltdtGetQueueRoute
            acltdtGetQueueRouteNum acltdtGetQueueRouteParam acltdtGetSliceInfoFromItem
            acltdtGetTensorTypeFromItem acltdtQueryChannelSize acltdtQueryQueueRoutes
            acltdtReceiveTensor acltdtSendTensor acltdtSetQueueAttr acltdtSetQueueRouteQueryInfo
            acltdtStopChannel acltdtUnbindQueueRoutes
        }
    };
}
