/* Runs the kernel `store` of the shared object on its standard input, and names its C library. */
#include <acl/acl.h>
#include <gnu/libc-version.h>
#include <runtime/rt.h>
#include <stdio.h>

int main(void) {
  static char image[1 << 20];
  const rtDevBinary_t binary = {RT_DEV_BINARY_MAGIC_ELF, 0, image, fread(image, 1, sizeof image, stdin)};
  void *handle, *args[] = {NULL, (void *)42};
  int result = 0;
  if (aclrtMalloc(&args[0], 8, 0) || rtDevBinaryRegister(&binary, &handle) ||
      rtFunctionRegister(handle, image, "store", "store", 0) || rtKernelLaunch(image, 1, args, sizeof args, NULL, NULL) ||
      aclrtMemcpyAsync(&result, sizeof result, args[0], sizeof result, ACL_MEMCPY_DEVICE_TO_HOST, NULL))
    return puts(aclGetRecentErrMsg()), 1;
  printf("glibc %s: %d\n", gnu_get_libc_version(), result);
  return 0;
}
