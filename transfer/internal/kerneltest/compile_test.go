package kerneltest

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

// The kernels use every call at every level, so compiling them checks the whole header.
func nvcc(t *testing.T, flags ...string) string {
	t.Helper()
	compiler, err := exec.LookPath(cmp.Or(os.Getenv("TELPHER_NVCC"), "nvcc"))
	testutil.Need(t, "nvcc", err)
	product := filepath.Join(t.TempDir(), "product")
	said, err := exec.Command(compiler, append(flags, "-Werror=all-warnings", "-o", product, "testdata/kernels.cu")...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, said)
	}
	return string(testutil.Must(os.ReadFile(product))(t))
}

func TestTheHeaderCompilesUnderNVCC(t *testing.T) { nvcc(t, "-c", "-std=c++11", "-arch=sm_90") }

func TestKernelsThatNVCCBuilt(t *testing.T) {
	devicetest.Open(t, "cuda")
	config := Config{Driver: "cuda", PTX: nvcc(t, "-ptx", "-DINLINED", "-arch=compute_75")}
	for _, w := range []way{direct, nearDirect, nearProxy} {
		t.Run(w.name, func(t *testing.T) {
			r := newRig(t, config, w)
			r.eachLevel(t, func(t *testing.T, l level) { r.testMoves(t, l, layouts[0], false) })
			r.testOrder(t, levels[1], Allocation{})
		})
	}
}
