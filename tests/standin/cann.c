/* The stand-in for CANN's libraries. It is C so that ctypes converts every argument as it would for the real ones.
 * Each call goes on to the function of the same name in runtime.py. */
#include <Python.h>

#include "cann.h"

static void (*before_asking)(void); /* for acl/acl.c */

static int32_t ask(const char *name, const uint64_t words[6]) {
    if (before_asking) before_asking();
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *module = PyImport_ImportModule("tests.standin.runtime");
    PyObject *result = module == NULL ? NULL : PyObject_CallMethod(
        module, "answer", "sKKKKKK", name, words[0], words[1], words[2], words[3], words[4], words[5]);
    int32_t code = result == NULL ? 507899 : PyLong_AsLong(result);
    if (PyErr_Occurred()) PyErr_Print();
    Py_XDECREF(result);
    Py_XDECREF(module);
    PyGILState_Release(lock);
    return code;
}

/* Benchmarks of host time set this. Work then costs nothing, and only questions reach Python. */
static int idle;
__attribute__((constructor)) static void read_environment(void) { idle = getenv("STANDIN_IDLE") != NULL; }

#define ASK(...) return ask(__func__, (uint64_t[6]){__VA_ARGS__})
#define TELL(...) if (idle) return 0; ASK(__VA_ARGS__)
#define WORD (uintptr_t)

rtError_t rtGetSocVersion(char *name, uint32_t size) { ASK(WORD name, size); }
rtError_t rtGetDeviceCount(int32_t *count) { ASK(WORD count); }
rtError_t rtGetDeviceInfo(uint32_t device, int32_t module, int32_t kind, int64_t *value) {
    ASK(device, module, kind, WORD value);
}
rtError_t rtGetC2cCtrlAddr(uint64_t *address, uint32_t *size) { TELL(WORD address); }
rtError_t rtGetL2CacheOffset(uint32_t device, uint64_t *offset) { ASK(device, WORD offset); }
rtError_t rtSetDevice(int32_t device) { TELL(device); }
rtError_t rtDeviceReset(int32_t device) { TELL(device); }
rtError_t rtDeviceSynchronize(void) { TELL(0); }
rtError_t rtStreamCreate(rtStream_t *stream, int32_t priority) { ASK(WORD stream); }
rtError_t rtStreamDestroy(rtStream_t stream) { TELL(WORD stream); }
rtError_t rtStreamSynchronize(rtStream_t stream) { TELL(WORD stream); }
rtError_t rtStreamSynchronizeWithTimeout(rtStream_t stream, int32_t timeout_ms) { TELL(WORD stream, timeout_ms); }

rtError_t rtDevBinaryRegister(const rtDevBinary_t *binary, void **handle) {
    *handle = malloc(1);
    TELL(WORD *handle, binary->magic, WORD binary->data, binary->length);
}
rtError_t rtDevBinaryUnRegister(void *handle) { TELL(WORD handle); }
rtError_t rtFunctionRegister(void *handle, const void *stub, const char *name, const void *info, uint32_t mode) {
    TELL(WORD handle, WORD stub, WORD name);
}
rtError_t rtKernelLaunch(const void *stub, uint32_t blocks, void *arguments, uint32_t size, void *unused,
                         rtStream_t stream) {
    TELL(WORD stub, blocks, WORD arguments, size, WORD stream);
}
rtError_t rtKernelLaunchWithFlagV2(const void *stub, uint32_t blocks, rtArgsEx_t *arguments, void *unused,
                                   rtStream_t stream, uint32_t flags, const rtTaskCfgInfo_t *config) {
    if (idle) return 0;
    uint64_t words[] = {WORD stub, blocks, WORD arguments->args, arguments->argsSize, WORD stream, config->schemMode};
    return ask("rtKernelLaunch", words);
}

rtError_t rtMalloc(void **memory, uint64_t size, rtMemType_t type, uint16_t module) {
    *memory = malloc(size);
    TELL(WORD *memory, size);
}
rtError_t rtFree(void *memory) { free(memory); TELL(WORD memory); }
rtError_t rtMemcpy(void *to, uint64_t room, const void *from, uint64_t size, rtMemcpyKind_t kind) {
    memcpy(to, from, size);
    TELL(WORD to);
}

aclError aclInit(const char *path) { TELL(0); }
aclError aclFinalize(void) { TELL(0); }
rtError_t rtProfSetProSwitch(void *command, uint32_t size) { TELL(0); }
int32_t MsprofRegisterCallback(uint32_t module, int (*callback)(unsigned, void *, unsigned)) { TELL(WORD callback); }
int32_t MsprofReportApi(uint32_t aging, const MsprofApi *api) { TELL(api->itemId); }
int32_t MsprofReportCompactInfo(uint32_t aging, const void *info, uint32_t size) {
    const MsprofCompactInfo *report = info;
    TELL(report->data.nodeBasicInfo.taskType, report->data.nodeBasicInfo.blockDim);
}
int32_t MsprofReportAdditionalInfo(uint32_t aging, const void *info, uint32_t size) {
    const MsprofAdditionalInfo *report = info;
    const MsprofContextIdInfo *context = (const void *)report->data;
    if (size != sizeof *report || report->magicNumber != MSPROF_REPORT_DATA_MAGIC_NUM) return -1;
    if (report->level != MSPROF_REPORT_NODE_LEVEL || report->type != MSPROF_REPORT_NODE_CONTEXT_ID_INFO_TYPE) return 0;
    TELL(context->opName, context->ctxIdNum, context->ctxIds[0]);
}
uint64_t MsprofSysCycleTime(void) { return 1; }
uint64_t MsprofGetHashId(const char *text, uint64_t size) { return WORD text; }

/* The model's clock, tm_engine::tm_time(). */
static int32_t currentTick(uint64_t *tick) { ASK(WORD tick); }
uint64_t _ZN9tm_engine7tm_timeEv(void) {
    uint64_t tick = 0;
    currentTick(&tick);
    return tick;
}
