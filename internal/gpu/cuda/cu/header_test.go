package cu

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/telpher-io/telpher/internal/testutil"
)

var constants = map[string]int64{
	"CUDA_ERROR_INVALID_VALUE": int64(ErrInvalidValue), "CUDA_ERROR_OUT_OF_MEMORY": int64(ErrOutOfMemory),
	"CUDA_ERROR_INVALID_IMAGE": int64(ErrInvalidImage), "CUDA_ERROR_INVALID_PTX": int64(ErrInvalidPTX),
	"CUDA_ERROR_NOT_FOUND": int64(ErrNotFound), "CUDA_ERROR_NOT_READY": int64(errNotReady),
	"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED": int64(ErrAlreadyRegistered), "sizeof(CUresult)": 4,

	"CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": attributeMultiprocessors, "CU_STREAM_CAPTURE_MODE_RELAXED": captureModeRelaxed,
	"CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": attributeMaxSharedBytes,

	"CU_MEM_ATTACH_GLOBAL": attachGlobal, "CU_MEMORYTYPE_HOST": memoryTypeHost, "CU_POINTER_ATTRIBUTE_MEMORY_TYPE": pointerMemoryType,
	"CU_POINTER_ATTRIBUTE_IS_MANAGED": pointerIsManaged, "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": pointerDeviceOrdinal,
	"CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP":       portableAndMapped,
	"CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP": portableAndMapped,

	"CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS": ipcEnablePeerAccess, "sizeof(CUipcMemHandle)": int64(len(IPCHandle{})),

	"CU_JIT_ERROR_LOG_BUFFER": jitErrorLog, "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES": jitErrorLogBytes,
	"CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": functionMaxSharedBytes, "CU_LAUNCH_PARAM_END_AS_INT": launchEnd,
	"CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT": launchBufferPointer, "CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT": launchBufferSize,

	"CU_STREAM_NON_BLOCKING": streamNonBlocking, "CU_EVENT_DISABLE_TIMING": eventDisableTiming,
	"CU_MEMCPY_SRC_ACCESS_ORDER_STREAM": accessOrderStream, "sizeof(CUmemcpyAttributes)": int64(unsafe.Sizeof(copyAttributes{})),
	"offsetof(CUmemcpyAttributes, srcAccessOrder)": int64(unsafe.Offsetof(copyAttributes{}.sourceAccessOrder)),
}

// These are called through a variable, so their arguments are counted here.
var arities = map[*function]int{
	cuGetErrorName: 2, cuGetErrorString: 2, cuMemsetD8Async: 4, cuMemsetD32Async: 4, cuMemsetD2D8Async: 6, cuMemsetD2D32Async: 6,
}

// toolkit returns the flags that find the cuda.h beside TELPHER_NVCC, and make it declare every version of a symbol under its own name.
func toolkit(t *testing.T) []string {
	nvcc, err := exec.LookPath(cmp.Or(os.Getenv("TELPHER_NVCC"), "nvcc"))
	testutil.Need(t, "nvcc", err)
	prefix, target := filepath.Dir(filepath.Dir(nvcc)), map[string]string{"amd64": "x86_64", "arm64": "sbsa"}[runtime.GOARCH]
	return []string{"-I", prefix + "/include", "-I", prefix + "/targets/" + target + "-linux/include", "-D__CUDA_API_VERSION_INTERNAL"}
}

func TestBindingsMatchTheHeader(t *testing.T) {
	h := testutil.IncludeHeader(t, "nvcc", "cuda.h", toolkit(t)...)
	h.Constants(constants)
	for f, arity := range arities {
		h.Equal("Function<decltype("+f.name+")>::arity", arity)
	}
	for _, call := range h.Calls() {
		switch call.Symbol {
		case cuIpcGetMemHandle.name, cuIpcOpenMemHandle.name: // The next test calls them.
		case cuMemcpyBatchAsyncV2.name:
			h.Line("#if CUDA_VERSION >= 13000")
			h.Fits(call, 0)
			h.Line("#endif")
		default:
			h.Declares(call.Symbol)
			h.Fits(call, 0)
		}
	}
}

// The stand-ins have the header's prototypes, so the C compiler decides where each argument lies.
func TestAnIPCHandleArrivesByValue(t *testing.T) {
	const source = `#include <cuda.h>
CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr base) {
  for (int i = 0; i < CU_IPC_HANDLE_SIZE; i++) handle->reserved[i] = base + i;
  return CUDA_SUCCESS;
}
CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *base, CUipcMemHandle handle, unsigned flags) {
  for (int i = 0; i < CU_IPC_HANDLE_SIZE; i++) if (handle.reserved[i] != handle.reserved[0] + i) return CUDA_SUCCESS;
  if (flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) *base = handle.reserved[0];
  return CUDA_SUCCESS;
}`
	path := filepath.Join(t.TempDir(), "ipc.so")
	testutil.Check(t, testutil.Compile("c", source, append(toolkit(t), "-shared", "-fPIC", "-o", path)...))
	library, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
	testutil.Check(t, err)
	for _, f := range []*function{cuIpcGetMemHandle, cuIpcOpenMemHandle} {
		address := f.address
		t.Cleanup(func() { f.address = address })
		if f.address, err = purego.Dlsym(library, f.name); err != nil {
			t.Fatal(err)
		}
	}
	handle, exportErr := ExportIPC(7)
	if base, err := handle.Open(); base != 7 || cmp.Or(exportErr, err) != nil {
		t.Errorf("got %d, %v, %v", base, exportErr, err)
	}
}
