/* What torch_npu calls of CANN. Whatever it calls for every operator is answered here, so that host times mean
 * something. The rest goes on to the function of the same name in runtime.py or operators.py. */
#include "cann.c"

#include <pthread.h>

typedef uint64_t word;
enum { MOST_WORDS = 24, MOST_AXES = 8, INVALID_DEVICE = 107001, NO_CONTEXT = 107002 };
static int32_t devices;
static __thread int32_t current_device = -1;

static int32_t forward(const char *name, const word words[MOST_WORDS]) {
    if (!Py_IsInitialized()) return 0; /* torch_npu's destructors run after Python has gone */
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *module = PyImport_ImportModule("tests.standin.acl.runtime");
    PyObject *result = module == NULL ? NULL : PyObject_CallMethod(
        module, "answer", "siK", name, current_device, WORD words);
    int32_t code = result == NULL ? 507899 : PyLong_AsLong(result);
    if (PyErr_Occurred()) PyErr_Print();
    Py_XDECREF(result);
    Py_XDECREF(module);
    PyGILState_Release(lock);
    return code;
}

/* Integers and pointers are passed alike, so one signature reads any call. Python drops the words past its last. */
#define EIGHT(T, p) T p##0, T p##1, T p##2, T p##3, T p##4, T p##5, T p##6, T p##7
#define ANY_CALL(name) int32_t name(EIGHT(word, a), EIGHT(word, b), EIGHT(word, c))
#define PASS(...) forward(__func__, (word[MOST_WORDS]){__VA_ARGS__})
#define PASS_ALL PASS(EIGHT(, a), EIGHT(, b), EIGHT(, c))
#define FORWARD(name) ANY_CALL(name) { return PASS_ALL; }
#define WORK(name) ANY_CALL(name) { return idle ? 0 : put_off((Work){#name, {EIGHT(, a)}}); }
#define OPERATOR(name) ANY_CALL(name##GetWorkspaceSize) { return idle ? 0 : PASS_ALL; } WORK(name)
#define SUCCEED(name) int32_t name(void) { return 0; }
#define REFUSE(name) int32_t name(void) { return 207000; /* feature not supported */ }

/* torch_npu holds Python's lock while it waits for the thread of its task queue, so that thread must not enter Python.
 * Its work is put off until Python next hears of any call. */
typedef struct { const char *name; word words[8]; } Work;
enum { MOST_WORK = 1 << 16 };
static Work backlog[MOST_WORK];
static word added, taken;
static pthread_mutex_t backlog_lock = PTHREAD_MUTEX_INITIALIZER;

static int32_t put_off(Work work) {
    pthread_mutex_lock(&backlog_lock);
    if (added - taken == MOST_WORK) abort();
    backlog[added++ % MOST_WORK] = work;
    return pthread_mutex_unlock(&backlog_lock);
}
int take_work(Work *work) {
    pthread_mutex_lock(&backlog_lock);
    int found = taken < added;
    if (found) *work = backlog[taken++ % MOST_WORK];
    pthread_mutex_unlock(&backlog_lock);
    return found;
}
static void catch_up(void) { PASS(0); }
__attribute__((constructor)) static void watch_launches(void) { before_asking = catch_up; }
WORK(aclrtMemcpyAsync) WORK(aclrtRecordEvent)

/* Devices. A context is its device's number plus one. */
int32_t aclrtGetDevice(int32_t *device) { *device = current_device; return current_device < 0 ? NO_CONTEXT : 0; }
int32_t aclrtGetDeviceCount(int32_t *count) { int32_t code = PASS(WORD count); devices = *count; return code; }
int32_t aclrtSetDevice(int32_t device) {
    if (device >= devices) return INVALID_DEVICE;
    current_device = device;
    return 0;
}
int32_t aclrtGetCurrentContext(word *context) { *context = current_device + 1; return *context ? 0 : NO_CONTEXT; }
int32_t aclrtSetCurrentContext(word context) { return aclrtSetDevice(context - 1); }
const char *aclrtGetSocName(void) {
    static char name[64];
    if (!*name) PASS(WORD name, sizeof name);
    return name;
}
const char *aclGetRecentErrMsg(void) { return ""; }
size_t aclGetCompileoptSize(void) { return sizeof "disable"; }
int32_t aclGetCompileopt(int option, char *value) { strcpy(value, "disable"); return 0; }
int32_t aclrtGetSysParamOpt(int option, int64_t *value) { *value = 0; return 0; }

/* Memory is the host's. */
int32_t aclrtMallocHost(void **memory, size_t size) { return posix_memalign(memory, 512, size); }
int32_t aclrtFreeHost(void *memory) { free(memory); return 0; }
int32_t aclrtMalloc(void **memory, size_t size) { aclrtMallocHost(memory, size); return PASS(WORD *memory, size); }
int32_t aclrtMallocAlign32(void **memory, size_t size) { return aclrtMalloc(memory, size); }
int32_t aclrtFree(void *memory) { int32_t code = PASS(WORD memory); free(memory); return code; }

/* Capture. Only while one is going on does the question reach Python. */
static int captures;
int32_t aclmdlRICaptureBegin(word stream) { captures++; return PASS(stream); }
int32_t aclmdlRICaptureEnd(word stream, word *graph) { captures--; return PASS(stream, WORD graph); }
int32_t aclmdlRICaptureGetInfo(word stream, int32_t *status, word *graph) {
    *status = 0;
    return captures ? PASS(stream, WORD status, WORD graph) : 0;
}

/* The arguments of aclnn operators. operators.py reads these structs. */
typedef struct {
    word data, dtype, format, offset, axes, stored_axes, shape[MOST_AXES], strides[MOST_AXES], stored[MOST_AXES];
} Tensor;
Tensor *aclCreateTensor(const word *shape, word axes, int dtype, const word *strides, word offset, int format,
                        const word *stored, word stored_axes, word data) {
    Tensor *tensor = malloc(sizeof *tensor);
    *tensor = (Tensor){data, dtype, format, offset, axes, stored_axes};
    memcpy(tensor->shape, shape, axes * sizeof(word));
    memcpy(tensor->strides, strides, axes * sizeof(word));
    memcpy(tensor->stored, stored, stored_axes * sizeof(word));
    return tensor;
}
word *aclCreateIntArray(const word *values, word count) {
    word *array = malloc((count + 1) * sizeof(word));
    array[0] = count;
    memcpy(array + 1, values, count * sizeof(word));
    return array;
}
word *aclCreateTensorList(const word *tensors, word count) { return aclCreateIntArray(tensors, count); }
word *aclCreateScalar(const word *value, int dtype) { return aclCreateIntArray((word[]){*value, dtype}, 2); }
int32_t aclDestroyTensorList(word *list) {
    for (word at = 1; at <= list[0]; at++) free((void *)list[at]);
    return aclrtFreeHost(list);
}
#define DESTROY(name) int32_t name(void *argument) { return aclrtFreeHost(argument); }
DESTROY(aclDestroyTensor) DESTROY(aclDestroyIntArray) DESTROY(aclDestroyScalar)

void *aclprofCreateConfig(void) { return malloc(1); }
DESTROY(aclprofDestroyConfig)

SUCCEED(aclAppLog) SUCCEED(aclSetCompileopt) SUCCEED(aclmdlRIDestroy) SUCCEED(aclmdlRICaptureThreadExchangeMode)
SUCCEED(aclprofSetConfig) SUCCEED(aclprofFinalize) SUCCEED(aclrtCtxSetSysParamOpt) SUCCEED(aclrtSetSysParamOpt)
SUCCEED(aclrtDestroyEvent) SUCCEED(aclrtResetEvent) SUCCEED(aclrtStreamWaitEvent) SUCCEED(aclrtResetDevice)
SUCCEED(aclrtDestroyStream) SUCCEED(aclrtDestroyStreamForce) SUCCEED(aclrtSetStreamFailureMode)
SUCCEED(aclrtSetDeviceSatMode) SUCCEED(aclrtSetStreamOverflowSwitch) SUCCEED(aclrtSetOpWaitTimeout)
SUCCEED(aclrtGetLastError) SUCCEED(aclrtPeekAtLastError) SUCCEED(aclrtSetStreamAttribute) SUCCEED(HcclSetConfig)

/* The older way to call an operator. torch_npu 2.10 casts a format so, by the operator Identity. */
Tensor *aclCreateTensorDesc(int dtype, int axes, const word *shape, int format) {
    word strides[MOST_AXES];
    for (word axis = axes, stride = 1; axis--; stride *= shape[axis]) strides[axis] = stride;
    return aclCreateTensor(shape, axes, dtype, strides, 0, format, shape, axes, 0);
}
int32_t aclSetTensorFormat(Tensor *tensor, int format) { tensor->format = format; return 0; }
int32_t aclSetTensorShape(Tensor *tensor, int axes, const word *stored) {
    memcpy(tensor->stored, stored, (tensor->stored_axes = axes) * sizeof(word));
    return 0;
}
void *aclCreateDataBuffer(void *data) { return data; }
static Tensor *copy_at(const Tensor *tensor, word data) {
    Tensor *copy = memcpy(malloc(sizeof *copy), tensor, sizeof *copy);
    copy->data = data;
    return copy;
}
int32_t aclopCompileAndExecute(const char *name, int input_count, Tensor **inputs, word *input_data, int output_count,
                               Tensor **outputs, word *output_data, word attributes, int engine, int flag, word path,
                               word stream) {
    if (strcmp(name, "Identity")) return 207000;
    Tensor *source = copy_at(*inputs, *input_data), *target = copy_at(*outputs, *output_data);
    return put_off((Work){"identity", {WORD source, WORD target, stream}});
}
DESTROY(aclDestroyTensorDesc) SUCCEED(aclDestroyDataBuffer) SUCCEED(aclSetTensorDescName) SUCCEED(aclSetTensorPlaceMent)
SUCCEED(aclopCreateAttr) SUCCEED(aclopDestroyAttr) SUCCEED(aclopSetAttrBool) SUCCEED(aclopSetAttrString)

/* vllm-ascend's C++ extension registers its own kernels when it is loaded. None of them is launched. */
SUCCEED(CheckLogLevel) SUCCEED(DlogRecord) SUCCEED(MsprofStr2Id) SUCCEED(mmGetTid) SUCCEED(strcpy_s)
SUCCEED(rtFunctionGetMetaInfo) SUCCEED(rtFunctionGetMetaInfoSize) SUCCEED(aclrtRegStreamStateCallback)
SUCCEED(aclrtBinaryLoadFromData) SUCCEED(aclrtBinaryUnLoad) SUCCEED(MsprofUnRegisterCallback)
REFUSE(aclrtBinaryGetFunctionByEntry) REFUSE(aclrtCreateContext) REFUSE(aclrtCtxGetCurrentDefaultStream)
REFUSE(aclrtGetDeviceInfo) REFUSE(aclrtGetHardwareSyncAddr) REFUSE(aclrtLaunchHostFunc) REFUSE(aclrtMemcpyBatchAsync)
REFUSE(aclrtGetPhyDevIdByUserDevId) REFUSE(aclrtGetResInCurrentThread) REFUSE(aclrtHostGetDevicePointer)
REFUSE(aclrtHostRegisterV2) REFUSE(aclrtHostUnregister)
REFUSE(aclrtLaunchKernelWithHostArgs) REFUSE(aclrtMemGetAllocationGranularity)
REFUSE(_ZN2fe13PlatFormInfos13GetLocalMemBwERKNS_12LocalMemTypeERm) REFUSE(_ZNK2fe13PlatFormInfos10GetCoreNumEv)
REFUSE(_ZN2fe13PlatFormInfos15GetLocalMemSizeERKNS_12LocalMemTypeERm) REFUSE(_ZN2fe19PlatformInfoManager8InstanceEv)
REFUSE(_ZN2fe13PlatFormInfos20SetCoreNumByCoreTypeERKSs)
REFUSE(_ZN2fe13PlatFormInfos22GetPlatformResWithLockERKSsS2_RSs)
REFUSE(_ZN2fe19PlatformInfoManager24InitRuntimePlatformInfosERKSs)
REFUSE(_ZN2fe19PlatformInfoManager31GetRuntimePlatformInfosByDeviceERKjRNS_13PlatFormInfosEb)

/* The wheels link to these, and no test needs them: older operators, dumps, and memory shared between processes. */
REFUSE(aclGetTensorDescDimV2) REFUSE(aclGetTensorDescFormat) REFUSE(aclGetTensorDescNumDims)
REFUSE(aclGetTensorDescType) REFUSE(aclopSetAttrDataType) REFUSE(aclopSetAttrFloat) REFUSE(aclopSetAttrInt)
REFUSE(aclopSetAttrListBool) REFUSE(aclopSetAttrListFloat) REFUSE(aclopSetAttrListInt)
REFUSE(aclopSetAttrListListInt) REFUSE(aclmdlInitDump) REFUSE(aclmdlSetDump) REFUSE(aclmdlFinalizeDump)
REFUSE(aclrtBinaryGetFunction) REFUSE(aclrtGetFunctionAddr) REFUSE(aclrtProcessReport)
REFUSE(aclrtDeviceCanAccessPeer) REFUSE(aclrtDeviceEnablePeerAccess) REFUSE(aclrtDeviceGetBareTgid)
REFUSE(aclrtMallocPhysical) REFUSE(aclrtFreePhysical) REFUSE(aclrtMapMem) REFUSE(aclrtUnmapMem)
REFUSE(aclrtReserveMemAddress) REFUSE(aclrtReleaseMemAddress) REFUSE(aclrtMemExportToShareableHandle)
REFUSE(aclrtMemImportFromShareableHandle) REFUSE(aclrtMemSetPidToShareableHandle)
