// GraphEngine's second copy of the error codes. They are constants, where ours are macros.
#ifndef __INC_EXTERNEL_RT_ERROR_CODES_H__
#define __INC_EXTERNEL_RT_ERROR_CODES_H__
static const int ACL_RT_SUCCESS = 0;
#endif
