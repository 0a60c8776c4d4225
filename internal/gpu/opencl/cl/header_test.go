package cl

import (
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

var constants = map[string]int64{
	"CL_DEVICE_NOT_FOUND": int64(errDeviceNotFound), "CL_PLATFORM_NOT_FOUND_KHR": int64(errPlatformNotFound),
	"CL_MEM_OBJECT_ALLOCATION_FAILURE": int64(ErrAllocationFailure), "CL_OUT_OF_HOST_MEMORY": int64(ErrOutOfHostMemory),
	"CL_BUILD_PROGRAM_FAILURE": int64(ErrBuildFailure), "CL_INVALID_KERNEL_NAME": int64(ErrInvalidKernelName),
	"CL_INVALID_BUFFER_SIZE": int64(ErrInvalidBufferSize), "CL_NON_BLOCKING": notBlocking, "CL_BLOCKING": blocking,

	"CL_DEVICE_TYPE_GPU": clDeviceTypeGPU, "CL_DEVICE_TYPE_ALL": clDeviceTypeAll, "CL_DEVICE_TYPE": clDeviceType,
	"CL_DEVICE_MAX_COMPUTE_UNITS": clDeviceMaxComputeUnits, "CL_DEVICE_MAX_WORK_GROUP_SIZE": clDeviceMaxWorkGroupSize,
	"CL_DEVICE_MAX_MEM_ALLOC_SIZE": clDeviceMaxMemAllocSize, "CL_DEVICE_MEM_BASE_ADDR_ALIGN": clDeviceMemBaseAddrAlign,
	"CL_DEVICE_GLOBAL_MEM_SIZE": clDeviceGlobalMemSize, "CL_DEVICE_LOCAL_MEM_SIZE": clDeviceLocalMemSize,
	"CL_DEVICE_NAME": clDeviceName, "CL_DEVICE_SVM_CAPABILITIES": clDeviceSVMCapabilities,
	"CL_DEVICE_SVM_FINE_GRAIN_BUFFER": clDeviceSVMFineGrainBuffer, "CL_CONTEXT_PLATFORM": clContextPlatform,

	"CL_MEM_READ_WRITE": clMemReadWrite, "CL_MEM_READ_ONLY": clMemReadOnly, "CL_MEM_USE_HOST_PTR": clMemUseHostPtr,
	"CL_MEM_ALLOC_HOST_PTR": clMemAllocHostPtr, "CL_MEM_SVM_FINE_GRAIN_BUFFER": clMemSVMFineGrainBuffer,
	"CL_MAP_READ": clMapRead, "CL_MAP_WRITE": clMapWrite, "CL_MEM_OBJECT_BUFFER": clMemObjectBuffer, "CL_MEM_TYPE": clMemType,
	"CL_MEM_SIZE": clMemSize, "CL_MEM_CONTEXT": clMemContext, "CL_MEM_ASSOCIATED_MEMOBJECT": clMemAssociatedMemobject,
	"CL_BUFFER_CREATE_TYPE_REGION": clBufferCreateTypeRegion, "offsetof(cl_buffer_region, size)": 8, "sizeof(cl_buffer_region)": 16,

	"CL_PROGRAM_BUILD_LOG": clProgramBuildLog, "CL_KERNEL_NUM_ARGS": clKernelNumArgs,
	"CL_KERNEL_ARG_ADDRESS_QUALIFIER": clKernelArgAddressQualifier, "CL_KERNEL_ARG_TYPE_NAME": clKernelArgTypeName,
	"CL_KERNEL_ARG_TYPE_QUALIFIER": clKernelArgTypeQualifier, "CL_KERNEL_ARG_ADDRESS_LOCAL": clKernelArgAddressLocal,
	"CL_KERNEL_ARG_ADDRESS_CONSTANT": clKernelArgAddressConstant, "CL_KERNEL_ARG_ADDRESS_PRIVATE": clKernelArgAddressPrivate,
	"CL_KERNEL_ARG_TYPE_CONST": clKernelArgTypeConst,
}

// These are called through a helper, so their arguments are counted here.
var arities = map[*function]int{
	clGetPlatformIDs: 3, clGetDeviceIDs: 5, clGetDeviceInfo: 5, clGetMemObjectInfo: 5, clGetKernelInfo: 5,
	clGetProgramBuildInfo: 6, clGetKernelArgInfo: 6, clSVMAlloc: 4, clSVMFree: 2,
}

func TestBindingsMatchTheHeaders(t *testing.T) {
	h := testutil.IncludeHeader(t, "opencl", "CL/opencl.h", "-DCL_TARGET_OPENCL_VERSION=200")
	h.Constants(constants)
	for status, name := range statusNames {
		h.Equal(name, status)
	}
	for _, f := range functions {
		h.Declares(f.name)
	}
	for f, arity := range arities {
		h.Equal("Function<decltype("+f.name+")>::arity", arity)
	}
	for _, call := range h.Calls() {
		if extra, ok := map[string]int{"call": 0, "create": 1}[call.Method]; ok {
			h.Fits(call, extra)
		}
	}
}
