package kerneltest

import (
	"cmp"
	"os"
	"strings"
	"testing"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/testutil"
)

func cStrings(texts ...string) (pointers []*byte) {
	for _, text := range texts {
		pointers = append(pointers, &append([]byte(text), 0)[0])
	}
	return pointers
}

// Pascal has its own branch of the header, and nvcc compiles the other.
func TestTheHeaderCompilesUnderNVRTC(t *testing.T) {
	library, err := purego.Dlopen(cmp.Or(os.Getenv("TELPHER_NVRTC"), "libnvrtc.so.12"), purego.RTLD_NOW)
	testutil.Need(t, "nvrtc", err)
	var (
		create  func(program *uintptr, source, name string, headers int32, contents, names []*byte) int32
		compile func(program uintptr, count int32, options []*byte) int32
		logSize func(program uintptr, size *uint64) int32
		readLog func(program uintptr, log []byte) int32
		destroy func(program *uintptr) int32
	)
	for name, function := range map[string]any{
		"CreateProgram": &create, "CompileProgram": &compile, "GetProgramLogSize": &logSize, "GetProgramLog": &readLog, "DestroyProgram": &destroy,
	} {
		purego.RegisterLibFunc(function, library, "nvrtc"+name)
	}
	header := string(testutil.Must(os.ReadFile("../../../include/telpher_device.cuh"))(t))
	source := strings.Replace(string(testutil.Must(os.ReadFile("testdata/kernels.cu"))(t)), "../../../../include/", "", 1)
	var program uintptr
	if result := create(&program, source, "kernels.cu", 1, cStrings(header), cStrings("telpher_device.cuh")); result != 0 {
		t.Fatalf("nvrtcCreateProgram: result %d", result)
	}
	defer destroy(&program)
	options := cStrings("-arch=sm_60")
	result, size := compile(program, int32(len(options)), options), uint64(1)
	logSize(program, &size)
	log := make([]byte, size)
	if readLog(program, log); result != 0 || strings.Contains(string(log), "telpher_device.cuh") {
		t.Errorf("result %d: %s", result, unix.ByteSliceToString(log))
	}
}
