package ucp

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

var constants = map[string]int64{
	"UCS_INPROGRESS": int64(inProgress), "UCS_ERR_BUSY": int64(errBusy), "UCS_ERR_LAST": int64(errLast), "sizeof(ucs_status_t)": 1,

	"UCP_PARAM_FIELD_FEATURES": paramFeatures, "UCP_PARAM_FIELD_MT_WORKERS_SHARED": paramWorkersShared,
	"UCP_FEATURE_RMA": featureRMA, "UCP_FEATURE_WAKEUP": featureWakeup,
	"UCP_PARAM_FIELD_REQUEST_INIT": paramRequestInit, "UCP_ATTR_FIELD_REQUEST_SIZE": attrRequestSize, "UCP_ATTR_FIELD_MEMORY_TYPES": attrMemoryTypes,

	"UCS_MEMORY_TYPE_HOST": int64(Host), "UCS_MEMORY_TYPE_CUDA": int64(CUDA), "UCS_MEMORY_TYPE_CUDA_MANAGED": int64(CUDAManaged),
	"UCP_MEM_MAP_PARAM_FIELD_ADDRESS": mapAddress, "UCP_MEM_MAP_PARAM_FIELD_LENGTH": mapLength,
	"UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE": mapMemoryType,

	"UCP_WORKER_PARAM_FIELD_THREAD_MODE": workerThreadMode, "UCP_WORKER_PARAM_FIELD_FLAGS": workerFlags,
	"UCS_THREAD_MODE_SERIALIZED": threadSerialized, "UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK": ignoreRequestLeak,

	"UCP_EP_PARAM_FIELD_REMOTE_ADDRESS": endpointAddress, "UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE": endpointErrMode,
	"UCP_EP_PARAM_FIELD_ERR_HANDLER": endpointErrHandler, "UCP_ERR_HANDLING_MODE_PEER": errModePeer,
	"UCP_EP_CLOSE_FLAG_FORCE": closeForce, "offsetof(ucp_err_handler_t, arg)": 8,

	"UCP_OP_ATTR_FIELD_FLAGS": opFlags, "UCP_OP_ATTR_FIELD_MEMORY_TYPE": opMemoryType, "UCP_OP_ATTR_FIELD_MEMH": opMemh,

	"UCP_FEATURE_AM": featureMessages, "UCP_AM_FLAG_WHOLE_MSG": wholeMessage, "UCP_AM_SEND_FLAG_REPLY": sendReply, "UCP_AM_SEND_FLAG_EAGER": sendEager,
	"UCP_AM_HANDLER_PARAM_FIELD_ID": handlerID, "UCP_AM_HANDLER_PARAM_FIELD_FLAGS": handlerFlags,
	"UCP_AM_HANDLER_PARAM_FIELD_CB": handlerCallback, "UCP_AM_HANDLER_PARAM_FIELD_ARG": handlerArgument,
	"UCP_AM_RECV_ATTR_FIELD_REPLY_EP": receivedReplyEndpoint, "UCP_AM_RECV_ATTR_FLAG_RNDV": receivedRendezvous,
}

var structs = map[string]any{
	"ucp_params_t": contextParams{}, "ucp_context_attr_t": contextAttr{}, "ucp_mem_map_params_t": mapParams{},
	"ucp_worker_params_t": workerParams{}, "ucp_ep_params_t": endpointParams{}, "ucp_request_param_t": requestParams{},
	"ucp_am_handler_param_t": handlerParams{}, "ucp_am_recv_param_t": receiveParams{},
}

// The headers are the compiler's own, or those beside the library that TELPHER_UCX_LIBRARY names.
func TestBindingsMatchTheHeaders(t *testing.T) {
	include := filepath.Join(filepath.Dir(cmp.Or(os.Getenv("TELPHER_UCX_LIBRARY"), "/usr/lib/libucp.so.0")), "..", "include")
	h := testutil.IncludeHeader(t, "ucx", "ucp/api/ucp.h", "-I", include)
	h.Constants(constants)
	capital := regexp.MustCompile("[A-Z]")
	for name, value := range structs {
		for field := range reflect.TypeOf(value).Fields() {
			if member := strings.ToLower(capital.ReplaceAllString(field.Name, "_$0")); member != "_" {
				h.Equal(fmt.Sprintf("offsetof(%s, %s)", name, member), field.Offset)
				h.Equal(fmt.Sprintf("sizeof(((%s*)0)->%s)", name, member), field.Type.Size())
			}
		}
	}
	for _, f := range functions {
		h.Declares(f.name)
	}
	for _, call := range h.Calls() {
		h.Fits(call, 0)
	}
}

func TestAnUnfitLibraryIsRefused(t *testing.T) {
	for _, c := range []struct{ source, want string }{
		{"", "No such file"},
		{"int other;", "is not UCX's libucp"},
		{"void ucp_get_version(unsigned *a, unsigned *b, unsigned *c) { *a = 1; *b = 13; *c = 1; }", "is UCX 1.13.1, and 1.19 or later is needed"},
	} {
		library := filepath.Join(t.TempDir(), "libucp.so.0")
		if c.source != "" {
			testutil.Need(t, "cc", testutil.Compile("c", c.source, "-shared", "-fPIC", "-o", library))
		}
		loaded.path = ""
		if err := Load(library); err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), library) {
			t.Errorf("got %v, want %q and the path", err, c.want)
		}
	}
}
