/* As much of CANN's headers as PyAsc's two shims need in order to compile. */
#pragma once
#include <stdint.h>

#define RTS_API
enum {
    PROF_CTRL_SWITCH = 1, PROF_COMMANDHANDLE_TYPE_START = 1, PROF_COMMANDHANDLE_TYPE_STOP = 2,
    PROF_TASK_TIME = 1, PROF_TASK_TIME_L1 = 2,
    MSPROF_REPORT_NODE_LEVEL = 10000, MSPROF_REPORT_DATA_MAGIC_NUM = 0x5A5A, MSPROF_REPORT_NODE_LAUNCH_TYPE = 5,
    MSPROF_REPORT_NODE_BASIC_INFO_TYPE = 0, MSPROF_REPORT_NODE_TENSOR_INFO_TYPE, MSPROF_REPORT_NODE_CONTEXT_ID_INFO_TYPE = 4,
};

typedef char char_t;
typedef int32_t rtError_t, aclError;
typedef uint32_t rtMemType_t, rtMemcpyKind_t;
typedef void rtSmDesc_t, *rtStream_t;
typedef struct { uint32_t magic, version; const void *data; uint64_t length; } rtDevBinary_t;
typedef struct { uint64_t profSwitch, type; } MsprofCommandHandle;
typedef struct { uint64_t level, magicNumber, type, threadId, reserve, beginTime, endTime, itemId; } MsprofApi;
typedef struct { uint64_t opName; } MsprofTensorInfo;
typedef struct { uint64_t opName; uint32_t ctxIdNum, ctxIds[55]; } MsprofContextIdInfo;
typedef struct {
    uint16_t magicNumber, level;
    uint32_t type, threadId, dataLen;
    uint64_t timeStamp;
    uint8_t data[232];
} MsprofAdditionalInfo;
typedef struct { void *args, *hostInputs; uint32_t argsSize, offsets[2]; uint8_t rest[8]; } rtArgsEx_t;
typedef struct { uint8_t qos, partId, schemMode, rest[13]; } rtTaskCfgInfo_t;
typedef struct {
    uint64_t magicNumber, level, type, threadId, timeStamp;
    struct { struct { uint64_t opName, taskType, opType, blockDim; } nodeBasicInfo; } data;
} MsprofCompactInfo;

#ifdef __cplusplus
extern "C" {
#endif
rtError_t rtGetSocVersion(char *name, uint32_t size);
rtError_t rtGetDeviceCount(int32_t *count);
rtError_t rtGetDeviceInfo(uint32_t device, int32_t module, int32_t kind, int64_t *value);
rtError_t rtGetC2cCtrlAddr(uint64_t *address, uint32_t *size);
rtError_t rtSetDevice(int32_t device);
rtError_t rtDeviceReset(int32_t device);
rtError_t rtDeviceSynchronize(void);
rtError_t rtStreamCreate(rtStream_t *stream, int32_t priority);
rtError_t rtStreamDestroy(rtStream_t stream);
rtError_t rtStreamSynchronize(rtStream_t stream);
rtError_t rtStreamSynchronizeWithTimeout(rtStream_t stream, int32_t timeout_ms);
rtError_t rtDevBinaryRegister(const rtDevBinary_t *binary, void **handle);
rtError_t rtDevBinaryUnRegister(void *handle);
rtError_t rtFunctionRegister(void *handle, const void *stub, const char *name, const void *info, uint32_t mode);
rtError_t rtKernelLaunch(const void *stub, uint32_t blocks, void *arguments, uint32_t size, void *, rtStream_t);
rtError_t rtMalloc(void **memory, uint64_t size, rtMemType_t type, uint16_t module);
rtError_t rtFree(void *memory);
rtError_t rtMemcpy(void *to, uint64_t room, const void *from, uint64_t size, rtMemcpyKind_t kind);
rtError_t rtProfSetProSwitch(void *command, uint32_t size);
aclError aclInit(const char *path);
aclError aclFinalize(void);
uint64_t MsprofSysCycleTime(void);
uint64_t MsprofGetHashId(const char *text, uint64_t size);
int32_t MsprofRegisterCallback(uint32_t module, int (*callback)(unsigned, void *, unsigned));
int32_t MsprofReportApi(uint32_t aging, const MsprofApi *api);
int32_t MsprofReportCompactInfo(uint32_t aging, const void *info, uint32_t size);
int32_t MsprofReportAdditionalInfo(uint32_t aging, const void *info, uint32_t size);
#ifdef __cplusplus
}
#endif
