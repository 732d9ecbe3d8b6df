/* A program in the manner of Ascend's samples, which tree.sh builds as their Makefiles do. */
#include <acl/acl.h>
#include <acl/acl_prof.h>
#include <runtime/rt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GIVES(call, code) ((call) == (code) ? (void)0 : (printf("%s: %s\n", #call, aclGetRecentErrMsg()), exit(1)))
#define OK(call) GIVES(call, ACL_SUCCESS)

int main(void) {
  uint32_t count;
  int32_t id;
  aclrtStream first, second;
  aclrtEvent start, done;
  void *device, *host, *back;
  float ms;
  size_t unused, total;

  OK(aclrtGetDeviceCount(&count));
  GIVES(aclInit("absent.json"), ACL_ERROR_INVALID_FILE);
  OK(aclInit(NULL));
  GIVES(aclInit(NULL), ACL_ERROR_REPEAT_INITIALIZE);
  OK(aclrtSetDevice(7));
  OK(aclrtGetDevice(&id));
  OK(aclrtSetDeviceSatMode(ACL_RT_OVERFLOW_MODE_INFNAN));
  OK(aclrtGetMemInfo(ACL_HBM_MEM, &unused, &total));
  GIVES(unused > 0 && unused < total, true);
  GIVES(aclrtMalloc(&device, 0, ACL_MEM_MALLOC_HUGE_FIRST), ACL_ERROR_INVALID_PARAM);
  OK(aclrtMalloc(&device, 8, ACL_MEM_MALLOC_HUGE_FIRST));
  OK(aclrtMallocHost(&host, 8));
  OK(aclrtMallocHost(&back, 8));
  OK(aclrtCreateStream(&first));
  /* The two libraries have one set of streams. */
  OK(rtStreamCreate(&second, 0));
  OK(aclrtSetStreamFailureMode(first, ACL_STOP_ON_FAILURE));
  OK(aclrtCreateEvent(&start));
  OK(aclrtCreateEventWithFlag(&done, ACL_EVENT_SYNC));

  OK(aclrtMemcpy(host, 8, "copied", 7, ACL_MEMCPY_DEFAULT));
  OK(aclrtStreamWaitEvent(second, done));
  OK(aclrtMemcpyAsync(back, 8, device, 7, ACL_MEMCPY_DEVICE_TO_HOST, second));
  OK(aclrtRecordEvent(start, first));
  OK(aclrtMemcpyAsync(device, 8, host, 7, ACL_MEMCPY_HOST_TO_DEVICE, first));
  OK(aclrtRecordEvent(done, first));
  OK(aclrtSynchronizeStream(second));
  OK(aclrtEventElapsedTime(&ms, start, done));
  OK(aclrtResetEvent(done, second));
  GIVES(aclrtMemcpy(device, 8, host, 8, 8), ACL_ERROR_INVALID_PARAM);
  GIVES(aclprofFinalize(), ACL_ERROR_PROF_NOT_RUN);

  OK(aclrtDestroyStream(first));
  OK(aclrtDestroyStream(second));
  OK(aclrtDestroyEvent(start));
  OK(aclrtDestroyEvent(done));
  OK(aclrtFree(device));
  GIVES(aclrtFree(device), ACL_ERROR_RT_PARAM_INVALID);
  OK(aclrtFreeHost(host));
  OK(aclrtResetDevice(7));
  OK(aclFinalize());
  printf("%s: %s on device %d of %u\n", aclrtGetSocName(), (char *)back, id, count);
  return 0;
}
