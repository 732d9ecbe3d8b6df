// A vendor's acl/acl.h. Its definitions clash with ours, so only one of the two can be in a program.
#pragma once

typedef void *aclrtStream;
typedef int aclError;
typedef enum aclrtMemcpyKind { ACL_MEMCPY_HOST_TO_HOST, ACL_MEMCPY_HOST_TO_DEVICE } aclrtMemcpyKind;
